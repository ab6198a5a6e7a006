"""From a model's name to its graph. No weight is read until a backend asks for it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from baton.backends.builder import QUANTIZATIONS, GraphBuilder
from baton.backends.encoding import DType
from baton.backends.graph import Graph, Op
from baton.backends.weight import Weight
from baton.core.errors import InvalidRequestError
from baton.core.params import SamplingParams
from baton.models.blocks.base import AdapterSite, ModelBlocks
from baton.models.checkpoints.checkpoint import Checkpoint, Outline
from baton.models.checkpoints.gguf.header import Header
from baton.models.checkpoints.gguf.tensors import Gguf
from baton.models.checkpoints.gguf.vocabulary import generation_config, tokenizer_arguments
from baton.models.checkpoints.methods import quantization_of
from baton.models.checkpoints.safetensors import Safetensors
from baton.models.checkpoints.safetensors_files import read_config
from baton.models.config import Config, read_json
from baton.models.families.known import family_of
from baton.models.hub import find_model

_logger = logging.getLogger("baton")


@dataclass(frozen=True)
class Model:
    # A checkpoint's folder, or the header of a GGUF model.
    source: Path | Header
    graph: Graph
    # The body that can be known without weights. A quantized checkpoint's tensors may split a product or add ops,
    # and so do adapters.
    plain_body: list[Op]
    # The values of `graph.weights`, in the same order.
    weights: list[Weight]
    # None if the model has no length of its own.
    max_length: int | None
    eos_token_ids: frozenset[int]
    # The fields of `SamplingParams` that the model's authors chose.
    sampling_defaults: dict[str, Any]
    # By the numbers that the graph gives them. None if it takes no adapters.
    adapter_sites: list[AdapterSite] | None


def load_model(
    name: str,
    dtype: DType | None = None,
    quantization: str | None = None,
    *,
    weights: bool = True,
    revision: str | None = None,
    served_tokens: int | None = None,
    adapts: bool = False,
    check_finite: bool = False,
    before_download: Callable[[Model], object] = bool,
) -> Model:
    """Without `weights`, none are downloaded or looked for. `served_tokens` is the context that was asked for.

    If weights have to be downloaded, `before_download` gets the model as its config tells it, and may raise.
    """

    build = partial(_build, quantization=quantization, served_tokens=served_tokens, adapts=adapts)

    def check_weights(folder: Path, file_bytes: int) -> None:
        model = build(folder, dtype, outline=True)
        # Some configs still say float32 though the weights were saved in 16 bits.
        if not dtype and file_bytes < 3 * sum(math.prod(weight.shape) for weight in model.weights):
            model = build(folder, "bfloat16", outline=True)
        before_download(model)

    source = find_model(
        name,
        lambda folder: family_of(read_config(folder)),
        check_weights,
        lambda header: before_download(build(header, dtype)),
        weights=weights,
        revision=revision,
    )
    model = build(source, dtype, outline=not weights, check_finite=check_finite)
    if quantization and not any(one.encoding in QUANTIZATIONS[quantization] for one in model.graph.weights):
        _logger.warning("--quantization changes nothing, because the matrices of %s are quantized already", name)
    return model


def tokenizer_of(source: Path | Header) -> Path | dict[str, Any]:
    """A folder for transformers to read, or the arguments of a tokenizer."""
    return source if isinstance(source, Path) else tokenizer_arguments(source)


def _build(
    source: Path | Header,
    dtype: DType | None,
    quantization: str | None,
    served_tokens: int | None,
    adapts: bool,
    outline: bool = False,
    check_finite: bool = False,
) -> Model:
    checkpoint: Checkpoint
    if isinstance(source, Header):
        checkpoint, generation = Gguf(source), generation_config(source)
        config, family = checkpoint.config, family_of(checkpoint.config)
    else:
        family = family_of(config := read_config(source))
        checkpoint = Outline(config) if outline else Safetensors(source, config, check_finite)
        path = source / "generation_config.json"
        generation = Config(read_json(path) if path.exists() else {}, str(path))
    builder = GraphBuilder(dtype, quantization)
    blocks = ModelBlocks(checkpoint, builder, served_tokens, adapts=adapts)
    graph = plain = builder.finish(family(blocks))
    if quantization_of(config):
        unquantized = ModelBlocks(Outline(config, quantized=False), GraphBuilder(), served_tokens)
        plain = unquantized.graph.finish(family(unquantized))
    elif adapts:
        unadapted = ModelBlocks(checkpoint, GraphBuilder(dtype, quantization), served_tokens)
        plain = unadapted.graph.finish(family(unadapted))
    if isinstance(checkpoint, Gguf):
        checkpoint.refuse_unread()
    eos_token_ids = _eos_token_ids(config) | _eos_token_ids(blocks.config) | _eos_token_ids(generation)
    defaults = sampling_defaults(generation)
    return Model(
        source, graph, plain.body, builder.weights, blocks.max_length, eos_token_ids, defaults, blocks.adapter_sites
    )


def _eos_token_ids(config: Config) -> frozenset[int]:
    if isinstance(config.fields.get("eos_token_id"), list):
        return frozenset(config.get("eos_token_id", list[int]))
    token = config.optional("eos_token_id", int)
    return frozenset() if token is None else frozenset([token])


def sampling_defaults(generation: Config) -> dict[str, Any]:
    chosen = {
        "temperature": generation.optional("temperature", float),
        "top_p": generation.optional("top_p", float),
        "top_k": generation.optional("top_k", int),
        "min_p": generation.optional("min_p", float),
        "repetition_penalty": generation.optional("repetition_penalty", float),
        "max_tokens": generation.optional("max_new_tokens", int) or None,
    }
    defaults: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise generation.error(str(error)) from error
    return defaults
