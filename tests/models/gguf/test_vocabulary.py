"""The tokenizer that a file describes, against the one that it was converted from."""

import random

import pytest
import tokenizers

from baton import LLM, StartupError
from baton.bench.prompts import STORY
from baton.models.checkpoints.gguf.header import read_header
from baton.models.checkpoints.gguf.splitting import SPLITTINGS
from baton.models.checkpoints.gguf.vocabulary import generation_config, tokenizer_arguments
from baton.models.hub import find_tokenizer
from baton.text.tokenizer import Tokenizer
from support.checkpoints import REAL_MODEL
from support.ggufs import vocabulary_of, write_gguf

BITS = [
    *"aZ09 \n\t\r.,'é你🦙_-",
    "  ",
    "'s",
    "'LL",
    "12345",
    "e\u0301",
    " the",
    "<|im_end|>",
    "<|end_of_text|>",
    "\u00a0",
]
PIECES = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a", "▁abc", "abc", "<tag>"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [2, 3, 3, 6, 6, *[1] * 9, 4],
    "tokenizer.ggml.scores": [*[0.0] * 9, -3.0, -1.0, -5.0, -6.0, -2.0, 0.0],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}


@pytest.fixture
def header_of(tmp_path):
    return lambda keys: read_header(write_gguf(tmp_path / "v.gguf", {"general.architecture": "llama"} | keys, {}))


@pytest.mark.parametrize(
    ("model", "architecture", "pre_tokenizer"),
    [(REAL_MODEL, "llama", "smollm"), ("ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe", "refact")],
)
def test_real_vocabularies_give_the_originals_ids(header_of, model, architecture, pre_tokenizer):
    keys = vocabulary_of(folder := find_tokenizer(model), pre_tokenizer) | {"general.architecture": architecture}
    count = len(keys["tokenizer.ggml.tokens"])
    keys["tokenizer.ggml.tokens"] += [f"[PAD{count}]", f"[PAD{count + 1}]"]
    keys["tokenizer.ggml.token_type"] += [5, 5]
    original, own, rng = Tokenizer(folder), Tokenizer(tokenizer_arguments(header_of(keys))), random.Random(0)
    # For SmolLM2, transformers drops the rule of tokenizer.json that cuts out digits.
    published = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in [STORY, *("".join(rng.choices(BITS, k=12)) for _ in range(500))]:
        assert own.encode(text) == (tokens := published.encode(text).ids), text
        assert own.decode(tokens) == original.decode(tokens)
    assert (own.digest, own.eos_token_id) == (original.digest, original.eos_token_id)
    assert all(own.is_special(token) == original.is_special(token) for token in range(count))
    assert own.template(False) == original.template(False)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["HiThere", "'", "S", " 1234", "e", "\u0301./", "\n"]),
        ("smollm", ["HiThere", "'", "S", " ", "1", "2", "3", "4", "e", "\u0301./", "\n"]),
        ("llama-bpe", ["HiThere", "'S", " ", "123", "4", "e", "\u0301./\n"]),
        ("qwen2", ["HiThere", "'S", " ", "1", "2", "3", "4", "e", "\u0301./\n"]),
        ("qwen35", ["HiThere", "'S", " ", "1", "2", "3", "4", "e\u0301", "./\n"]),
        ("tekken", ["Hi", "There", "'S", " ", "1", "2", "3", "4", "e\u0301", "./\n"]),
        ("gpt-4o", ["Hi", "There'S", " ", "123", "4", "e\u0301", "./\n"]),
    ],
)
def test_each_kind_of_splitting(name, words):
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in SPLITTINGS[name].pre_tokenizer().pre_tokenize_str(text)] == words


@pytest.mark.parametrize(
    ("keys", "pieces"),
    [
        ({}, "<s> ▁abc ▁ <0xC3> <0xA9> <tag> ▁ c ab"),
        ({"add_bos_token": False, "add_eos_token": True}, "▁abc ▁ <0xC3> <0xA9> <tag> ▁ c ab </s>"),
        ({"add_space_prefix": False}, "<s> abc ▁ <0xC3> <0xA9> <tag> c ab"),
        ({"metaspace.prepend_scheme": "first"}, "<s> ▁abc ▁ <0xC3> <0xA9> <tag> c ab"),
        ({"model": "gemma4", "merges": ["a b"]}, "<s> ab c ▁ <0xC3> <0xA9> <tag> c ab"),
    ],
)
def test_sentencepiece(header_of, keys, pieces):
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = Tokenizer(tokenizer_arguments(header_of(SENTENCEPIECE | changes)))
    assert list(map(tokenizer.piece, tokenizer.encode("abc é<tag>cab"))) == pieces.split()
    assert tokenizer.decode(tokenizer.encode(" abc é", add_special_tokens=False)).lstrip() == "abc é"
    assert (tokenizer.is_special(2), tokenizer.is_special(PIECES.index("<tag>"))) == (True, False)


@pytest.mark.parametrize(
    ("kinds", "keys", "stops"),
    [
        ({"a": 1, "b": 3, "c": 3, "d": 3}, {"eos": 1, "eot": 2, "eom": 3, "bos": 0}, {"b", "c", "d"}),
        ({"<|im_end|>": 3, "<|im_start|>": 3, "</s>": 1}, {"eos": 2**32 - 1}, {"<|im_end|>"}),
        ({"<|end|>": 3, "</s>": 3}, {}, {"<|end|>", "</s>"}),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {}, {"<|return|>", "<|call|>"}),
        ({"<eos>": 3, "<turn|>": 3, "<|tool_response>": 4, "</s>": 4}, {}, {"<eos>", "<turn|>", "<|tool_response>"}),
    ],
)
def test_stop_tokens(header_of, kinds, keys, stops):
    listed = {"tokens": list(kinds), "token_type": list(kinds.values())} | {f"{k}_token_id": v for k, v in keys.items()}
    header = header_of({f"tokenizer.ggml.{key}": value for key, value in listed.items()})
    assert {list(kinds)[token] for token in generation_config(header).fields["eos_token_id"]} == stops


def test_a_template_for_tools(header_of):
    templates = {"tokenizer.chat_template": "{{ 1 }}", "tokenizer.chat_template.tool_use": "{{ 2 }}"}
    tokenizer = Tokenizer(tokenizer_arguments(header_of(SENTENCEPIECE | templates)))
    assert [tokenizer.template(False), tokenizer.template(True)] == list(templates.values())


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "new"}, "pre-tokenizer 'new'"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"model": "t5"}, "tokenizer 't5'"),
        ({"merges": ["a 🦙"]}, "lacks a token of the merge 'a 🦙'"),
        ({"tokens": ["a", "a"], "token_type": None}, "has 'a' twice"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(llama, header_of, keys, cause):
    header = header_of(llama[0] | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    with pytest.raises(StartupError, match=f"{cause}.*--tokenizer"):
        tokenizer_arguments(header)


def test_another_models_tokenizer_stands_in(write_llama, tiny):
    path = write_llama({"tokenizer.ggml.pre": "new", "tokenizer.chat_template": None, "general.sampling.temp": 0.0})
    with LLM(path, tokenizer=str(tiny("llama"))) as llm:
        first, second = (llm.chat([{"role": "user", "content": "Hi"}], max_tokens=8)[0] for _ in range(2))
    assert first.token_ids == second.token_ids
