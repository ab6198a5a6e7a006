"""The tokenizer, chat template and stop tokens that a GGUF file describes."""

from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from baton.core.errors import StartupError
from baton.models.checkpoints.gguf.header import Header
from baton.models.checkpoints.gguf.metadata import section
from baton.models.checkpoints.gguf.splitting import SPLITTINGS
from baton.models.config import Config

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
# SentencePiece's own limit. Finding a piece's merges takes the square of its length.
_LONGEST_PIECE = 512
_SPACE = "\u2581"
# A file has room for only three stop tokens, and often names one. So llama.cpp knows these by their text.
_STOPS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<EOT>", "[EOT]", "[EOS]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_p", "top_k", "min_p")
}


class _Vocabulary(NamedTuple):
    keys: Config
    tokens: list[str]
    kinds: list[int]

    @staticmethod
    def of(header: Header) -> "_Vocabulary":
        keys = section(header, "tokenizer.ggml.")
        tokens = keys.get("tokens", list[str], [])
        kinds = keys.get("token_type", list[int], [_NORMAL] * len(tokens))
        if len(kinds) != len(tokens):
            raise header.error(f"it has {len(tokens)} tokens, but {len(kinds)} in tokenizer.ggml.token_type")
        # The converter fills the vocabulary up to the size of the table.
        while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
            tokens.pop()
        return _Vocabulary(keys, tokens, kinds[: len(tokens)])

    def id_of(self, role: str) -> int | None:
        token = self.keys.optional(f"{role}_token_id", int)
        return token if token is not None and 0 <= token < len(self.tokens) else None


def generation_config(header: Header) -> Config:
    vocabulary, sampling = _Vocabulary.of(header), section(header, "general.sampling.").fields
    found = {text: token for token, text in enumerate(vocabulary.tokens) if text in _STOPS}
    # In gpt-oss it ends only one message of an answer.
    if "<|return|>" in found:
        found.pop("<|end|>", None)
    # To Qwen and Gemma it is a piece of HTML.
    if "</s>" in found and vocabulary.kinds[found["</s>"]] != _CONTROL:
        del found["</s>"]
    stops = [token for token in (*map(vocabulary.id_of, ("eos", "eot", "eom")), *found.values()) if token is not None]
    return Config({"eos_token_id": stops} | {name: sampling.get(key) for name, key in _SAMPLING.items()}, header.source)


def tokenizer_arguments(header: Header) -> dict[str, Any]:
    """For transformers' PreTrainedTokenizerFast."""
    vocabulary = _Vocabulary.of(header)
    keys, tokens, kind = vocabulary.keys, vocabulary.tokens, vocabulary.keys.get("model", str, "none")
    if kind not in ("gpt2", "llama", "gemma4") or not tokens:
        raise _unknown(keys, f"the tokenizer {kind!r} is not supported" if tokens else "it has no vocabulary")
    architecture = section(header, "general.").get("architecture", str)
    tokenizer, adds_bos = (
        _byte_level(vocabulary, architecture) if kind == "gpt2" else (_sentencepiece(vocabulary), True)
    )
    # Phi-3's special tokens swallow the space after them, and a file cannot say so.
    strips = kind == "llama" and architecture == "phi3"
    added = [
        AddedToken(
            text,
            special=one != _USER_DEFINED,
            normalized=False,
            rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, one in zip(tokens, vocabulary.kinds, strict=True)
        if one in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    wanted = {"bos": keys.get("add_bos_token", bool, adds_bos), "eos": keys.get("add_eos_token", bool, False)}
    ends = {role: token for role in wanted if wanted[role] and (token := vocabulary.id_of(role)) is not None}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in ends],
        special_tokens=[{"id": role, "ids": [token], "tokens": [tokens[token]]} for role, token in ends.items()],
    )
    named = {name: tokens[token] for name, role in _ROLES.items() if (token := vocabulary.id_of(role)) is not None}
    return {"tokenizer_object": tokenizer, "chat_template": _templates(header), **named}


def _templates(header: Header) -> str | dict[str, str] | None:
    default = section(header, "tokenizer.chat_").optional("template", str)
    others = section(header, "tokenizer.chat_template.")
    named = {name: others.get(name, str) for name in others.fields}
    return named | ({"default": default} if default else {}) if named else default


def _byte_level(vocabulary: _Vocabulary, architecture: str) -> tuple[Tokenizer, bool]:
    """Also whether a prompt begins with BOS, if the file does not say."""
    keys = vocabulary.keys
    if (name := keys.get("pre", str, "default")) not in SPLITTINGS:
        raise _unknown(keys, f"the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported")
    # The converter takes Granite 3's tokenizer for Refact's, which differs in the spaces before a digit.
    splitting = SPLITTINGS["gpt-2" if name == "refact" and architecture.startswith("granite") else name]
    tokenizer = _pairing(vocabulary, _stored_merges(keys), ignore_merges=splitting.whole_words)
    if keys.get("normalizer.nfc", bool, splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(vocabulary: _Vocabulary) -> Tokenizer:
    keys, unknown = vocabulary.keys, vocabulary.id_of("unknown")
    is_gemma4 = keys.fields["model"] == "gemma4"
    merges = _stored_merges(keys) if is_gemma4 else _implied_merges(vocabulary)
    fallback = {} if unknown is None else {"unk_token": vocabulary.tokens[unknown], "fuse_unk": True}
    tokenizer = _pairing(vocabulary, merges, byte_fallback=True, **fallback)
    prefixes = keys.get("add_space_prefix", bool, not is_gemma4)
    scheme = keys.get("metaspace.prepend_scheme", str, "always") if prefixes else "never"
    if scheme == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    else:
        prefix = [normalizers.Prepend(_SPACE)] if scheme == "always" else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    strip = [] if scheme == "never" else [decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def _pairing(vocabulary: _Vocabulary, merges: list[tuple[str, str]], **settings: Any) -> Tokenizer:
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}
    if len(ids) < len(vocabulary.tokens):
        twice = next(text for token, text in enumerate(vocabulary.tokens) if ids[text] != token)
        raise _unknown(vocabulary.keys, f"its vocabulary has {twice[:60]!r} twice")
    # The library panics at some of these, which prints a trace.
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise _unknown(vocabulary.keys, f"its vocabulary lacks a token of the merge {f'{left} {right}'[:60]!r}")
    return Tokenizer(models.BPE(ids, merges, **settings))


def _stored_merges(keys: Config) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in keys.get("merges", list[str])]


def _implied_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of the highest score."""
    scores = vocabulary.keys.get("scores", list[float])
    if len(scores) < len(vocabulary.tokens):
        raise _unknown(vocabulary.keys, "some tokens have no score in tokenizer.ggml.scores")
    normal = {text: scores[token] for token, text in enumerate(vocabulary.tokens) if vocabulary.kinds[token] == _NORMAL}
    if max(map(len, normal), default=0) > _LONGEST_PIECE:
        raise _unknown(vocabulary.keys, f"it has a token of more than {_LONGEST_PIECE} characters")
    return [
        (text[:cut], text[cut:])
        for text in sorted(normal, key=normal.__getitem__, reverse=True)
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in normal and text[cut:] in normal
    ]


def _unknown(keys: Config, problem: str) -> StartupError:
    return keys.error(f"{problem}; name the original model with --tokenizer")
