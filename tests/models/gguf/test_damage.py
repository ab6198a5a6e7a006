"""Files that are cut short, inconsistent, or more than Baton computes."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from baton import StartupError
from baton.models.loader import load_model, tokenizer_of
from support.checkpoints import refusal
from support.ggufs import Type

Q = "blk.1.attn_q.weight"


def after_name(data, name):
    return data.index(name.encode()) + len(name)


def patch(path, name, skip_bytes, code, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, after_name(data, name) + skip_bytes, value)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "falcon"}, {}, "architecture 'falcon' is not supported; supported are gemma3, "),
        ({"general.type": "adapter"}, {}, "it holds no model: its general.type is 'adapter'"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "llama.attention.max_alibi_bias=8.0 is not supported"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal=False is not supported"),
        ({"llama.pooling_type": 3}, {}, "llama.pooling_type=3 is not supported"),
        ({"llama.rope.scaling.type": "cubic"}, {}, "rope.scaling.type='cubic' is not supported"),
        ({"llama.rope.dimension_count": 8}, {}, "does not rotate only a part of each head"),
        ({"llama.rope.freq_base": -1.0}, {}, "model.gguf: rope: rope_theta must be positive"),
        ({"llama.embedding_length": None}, {}, "embedding_length is missing"),
        ({"llama.embedding_length": "wide"}, {}, "embedding_length: Expected `int`, got `str`"),
        ({"llama.block_count": 2**31}, {}, "block_count is 2147483648; the limit is 4096"),
        ({"llama.block_count": 4}, {}, "it has no tensor blk.3.attn_norm.weight"),
        ({"llama.block_count": 2}, {}, "it has blk.2."),
        ({"llama.attention.head_count_kv": [2, 2]}, {}, "must have a count for each of the 3 layers"),
        ({"llama.attention.head_count_kv": [2, 1, 2]}, {"blk.1.attn_k.weight": np.ones((16, 96))}, "shape [16, 96]"),
        (
            {"llama.attention.head_count_kv": 3},
            {},
            "attn_k.weight has shape [32, 96], but the metadata implies [48, 96]",
        ),
        ({"general.sampling.top_p": 7.0}, {}, "top_p"),
        ({}, {Q: None}, f"it has no tensor {Q}"),
        ({}, {Q: np.ones((48, 192))}, f"{Q} has shape [48, 192], but the metadata implies [96, 96]"),
        ({}, {"blk.1.attn_q.scale": np.ones(1)}, "it has blk.1.attn_q.scale, for which"),
        ({}, {"rope_freqs.weight": np.zeros(8)}, "rope_freqs.weight must hold positive numbers"),
        ({}, {Q: (np.zeros((96, 66), np.uint8), Type.IQ2_XXS)}, f"{Q} is IQ2_XXS; Baton loads FLOAT32, "),
    ],
)
def test_what_is_inconsistent_or_not_computed_is_named(write_llama, keys, tensors, cause):
    assert cause in refusal(write_llama(keys, tensors))


def test_keys_and_tensors_that_change_nothing_are_accepted(write_llama):
    keys = {"llama.expert_count": 0, "llama.attention.causal": True, "llama.rope.scaling.type": "none"}
    path = write_llama(keys | {"llama.vision.block_count": 2}, {"v.blk.0.attn_q.weight": np.ones(4)})
    assert load_model(str(path)).graph == load_model(str(write_llama(name="plain.gguf"))).graph


@pytest.mark.parametrize(
    ("name", "skip_bytes", "code", "value", "cause"),
    [
        ("GGUF", -4, "I", 0, "it is not a GGUF file"),
        ("GGUF", 0, "I", 1, "it is of version 1"),
        ("GGUF", 0, "I", 3 << 24, "it is big-endian"),
        ("GGUF", 4, "Q", 2**60, "tensors, where the limit is"),
        ("tokenizer.ggml.tokens", 8, "Q", 2**40, "damaged at tokenizer.ggml.tokens: 1,099,511,627,776 items"),
        ("tokenizer.ggml.tokens", 16, "Q", 2**63, "damaged at tokenizer.ggml.tokens: a length that passes"),
        ("tokenizer.ggml.tokens", 0, "I", 77, "damaged at tokenizer.ggml.tokens: a value of the unknown type 77"),
        (Q, 0, "I", 9, f"damaged at {Q}: 9 axes"),
        (Q, 4, "Q", 0, f"{Q} is empty"),
        (Q, 12, "Q", 2**62, f"it is truncated: {Q} ends at byte"),
        (Q, 12, "Q", 97, f"{Q} overlaps"),
        (Q, 20, "I", Type.F16, f"{Q} has more bytes than its type and shape account for"),
        (Q, 20, "I", Type.Q4_K, f"{Q} has rows of 96 values, but Q4_K comes in blocks of 256"),
        (Q, 20, "I", 222, f"{Q} is of the unknown type 222"),
        (Q, 24, "Q", 7, f"{Q} does not start at a multiple of 32 bytes"),
        (Q, -len("1.attn_q.weight"), "B", ord("0"), "it has blk.0.attn_q.weight twice"),
    ],
)
def test_a_damaged_header_is_named(write_llama, name, skip_bytes, code, value, cause):
    assert cause in refusal(patch(write_llama(), name, skip_bytes, code, value))


def test_a_file_that_ends_early_names_where(write_llama):
    data, tensors = (path := write_llama()).read_bytes(), gguf.GGUFReader(path).tensors
    ends = {
        0: "it is not a GGUF file",
        after_name(data, "tokenizer.ggml.merges") + 40: "it ends in the header, within tokenizer.ggml.merges",
        tensors[5].data_offset + 1: f"it is truncated: {tensors[5].name} ends at byte",
        len(data) - 1: f"it is truncated: {tensors[-1].name} ends at byte",
    }
    for end, cause in ends.items():
        path.with_name("cut.gguf").write_bytes(data[:end])
        assert cause in refusal(path.with_name("cut.gguf"))


def test_a_file_that_shrinks_while_it_loads(write_llama):
    model = load_model(str(path := write_llama()))
    path.write_bytes(b"")
    with pytest.raises(StartupError, match=r"changed or became unreadable while token_embd\.weight was loading"):
        model.weights[0].read("float32")


def test_a_false_length_in_a_large_file_allocates_little(write_llama):
    with patch(write_llama(), "tokenizer.chat_template", 4, "Q", 2**30).open("r+b") as file:
        file.truncate(2**31)
    tracemalloc.start()
    cause, (_, peak_bytes) = refusal(file.name), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "damaged at tokenizer.chat_template" in cause
    assert peak_bytes < 8 << 20


def test_random_damage_to_the_header_gives_a_model_or_one_line(write_llama, capfd):
    path, rng, outcomes = (
        write_llama(types=lambda _, values: [Type.F32, Type.Q4_0][values.ndim - 1]),
        random.Random(0),
        [],
    )
    data = path.read_bytes()[: gguf.GGUFReader(path).data_offset]
    # The vocabulary is most of the header, and would take most of the hits.
    spans = (
        (0, after_name(data, "ggml.tokens") + 24),
        (data.index(b"ggml.eos_token_id"), len(data) - 8),
        (0, len(data) - 8),
    )
    for _ in range(600):
        damaged = bytearray(data)
        for _ in range(rng.choice([1, 1, 3])):
            noise = rng.choice([rng.randbytes(1), bytes([rng.randrange(14)]), b"\xff" * 4, bytes(4), rng.randbytes(8)])
            damaged[(place := rng.randrange(*rng.choice(spans))) : place + len(noise)] = noise
        with path.open("r+b") as file:
            file.write(damaged)
        try:
            tokenizer_of((model := load_model(str(path))).source)
            outcomes.append(all(weight.read("float32").shape == weight.shape for weight in model.weights))
        except StartupError as error:
            assert str(error).isprintable()
            outcomes.append(None)
    assert set(outcomes) == {True, None}
    assert not capfd.readouterr().err
