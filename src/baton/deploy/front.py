"""The side of a model that faces clients: its tokenizer, defaults and limits."""

from random import Random, SystemRandom
from typing import NamedTuple

import msgspec
import xxhash

from baton.backends.state import slot_fingerprint
from baton.deploy.options import Options
from baton.deploy.sizing import context_tokens
from baton.models.config import Config
from baton.models.hub import find_tokenizer
from baton.models.loader import Model, load_model, sampling_defaults, tokenizer_of
from baton.protocol.messages import Fingerprint
from baton.text.constraints import Compiler, Vocabulary
from baton.text.prompts import Prompter
from baton.text.tokenizer import Tokenizer


class Front(NamedTuple):
    prompter: Prompter
    vocabulary: Vocabulary
    # The part of a worker's fingerprint that can be had without weights.
    identity: Fingerprint


def load_front_alone(model: str, options: Options) -> Front:
    """For a router, which reads no weights."""
    outline = load_model(model, weights=False, revision=options.revision, served_tokens=options.max_model_len)
    return load_front(outline, options)


def load_front(model: Model, options: Options) -> Front:
    """Its limit is the whole context, until the workers' pools are known."""
    context, width = context_tokens(options, model.max_length), model.graph.logits.width
    source = find_tokenizer(options.tokenizer) if options.tokenizer else model.source
    tokenizer = Tokenizer(tokenizer_of(source), options.chat_template)
    # Configs often keep a default EOS id that their vocabulary lacks.
    every_eos = model.eos_token_ids | {tokenizer.eos_token_id}
    eos = frozenset(token for token in every_eos if token is not None and 0 <= token < min(tokenizer.vocab_size, width))
    vocabulary = Vocabulary(tokenizer.to_json(), tokenizer.vocab_size, sorted(eos))
    identity = {
        # Without the head, which may or may not be stored apart from the embedding.
        "config": xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode([model.plain_body, width])),
        "vocabulary": tokenizer.digest,
        **slot_fingerprint(model.graph.state_bytes),
    }
    overrides = sampling_defaults(Config(options.override_generation_config or {}, "--override-generation-config"))
    defaults = (model.sampling_defaults if options.generation_config == "auto" else {}) | overrides
    seeds = SystemRandom() if options.seed is None else Random(options.seed)
    prompter = Prompter(tokenizer, Compiler(vocabulary), width, eos, defaults, context, context, seeds)
    return Front(prompter, vocabulary, identity)
