"""The readers of quantized safetensors, bit for bit, and what they refuse."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from baton import StartupError
from baton.models.checkpoints.safetensors import Safetensors
from baton.models.config import Config
from support.checkpoints import outline
from support.quantized import awq, compressed, fp8, gptq, mxfp4

NAME = "model.layers.0.mlp.up_proj.weight"
FUSED = "model.layers.0.mlp.experts.gate_up_proj"
GROUPS = st.sampled_from([32, 64, 96, 128, 512, -1])
BLOCKS = st.tuples(st.sampled_from([1, 5, 32, 128]), st.sampled_from([32, 128]))
SIDES = st.tuples(st.just(1), GROUPS) | BLOCKS | st.just((-1, -1))
SCALE_TYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
EITHER = st.booleans()
ANY_AXES = {
    "fp8": st.builds(fp8, BLOCKS | st.none(), st.sampled_from(["_scale", "_scale_inv"])),
    "float": st.builds(compressed, st.just("float"), st.just(8), SIDES, dtype=SCALE_TYPES),
    "int": st.builds(
        compressed, st.just("int"), st.integers(2, 8), SIDES, symmetric=EITHER, packed=EITHER, dtype=SCALE_TYPES
    ),
}
TWO_AXES = {
    "ordered": st.builds(
        compressed, sides=st.sampled_from([(1, 32), (1, 128)]), symmetric=EITHER, ordered=st.just(True)
    ),
    "awq": st.builds(awq, GROUPS),
    "gptq": st.builds(
        gptq, st.sampled_from([2, 3, 4, 8]), GROUPS, symmetric=EITHER, ordered=EITHER, version=st.sampled_from([1, 2])
    ),
}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def opened(folder, config, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, Path(folder) / "model.safetensors")
    return Safetensors(Path(folder), Config({"quantization_config": json.loads(json.dumps(config))}))


def assert_reads_back(form, name, values, data):
    tensors, meant = form.write(name, values)
    start = data.draw(st.integers(0, len(values) - 1))
    some = slice(start, data.draw(st.integers(start + 1, len(values))))
    with tempfile.TemporaryDirectory() as folder:
        weight = opened(folder, form.config, tensors).weight(name, *values.shape)
        assert weight.stored()["codes"].max() < 2**weight.encoding.bits
        # With an fp32 scale, scale * code - scale * zero rounds twice.
        groups = weight.encoding.groups
        tolerance = 2e-6 if groups.zeros and groups.scale_type == "float32" else 0
        np.testing.assert_allclose(weight.read("float32"), meant.numpy(), rtol=0, atol=tolerance)
        np.testing.assert_array_equal(weight.read("float32", some), weight.read("float32")[some])


@pytest.mark.parametrize("kind", ANY_AXES | TWO_AXES)
@settings(max_examples=40)
@given(outputs=st.integers(1, 150), inputs=st.integers(1, 600), data=st.data())
def test_a_matrix(kind, outputs, inputs, data):
    assert_reads_back(data.draw((ANY_AXES | TWO_AXES)[kind]), NAME, noise(outputs, inputs), data)


@pytest.mark.parametrize("kind", [*ANY_AXES, "mxfp4"])
@settings(max_examples=20)
@given(shape=st.tuples(st.integers(1, 4), st.integers(1, 35), st.integers(1, 5)), data=st.data())
def test_fused_experts(kind, shape, data):
    form = data.draw(ANY_AXES.get(kind, st.just(mxfp4())))
    assert_reads_back(form, FUSED, noise(shape[0], 2 * shape[1], 32 * shape[2]), data)


def test_every_fp8_code_under_scales_that_are_powers_of_two(tmp_path):
    codes = torch.arange(256).byte().repeat(3, 1).view(torch.float8_e4m3fn)
    scales = torch.tensor([[0], [127], [140]]).byte().view(torch.float8_e8m0fnu)
    weight = opened(tmp_path, fp8(None).config, {NAME: codes, f"{NAME}_scale_inv": scales}).weight(NAME, 3, 256)
    numbers = ~codes[0].float().isnan()
    np.testing.assert_array_equal(weight.read("float32")[:, numbers], (codes.float() * scales.float())[:, numbers])


def test_every_mxfp4_scale(tmp_path):
    tensors = {"_blocks": torch.full((1, 255, 1, 16), 0x92), "_scales": torch.arange(255).reshape(1, 255, 1)}
    checkpoint = opened(tmp_path, mxfp4().config, {FUSED + part: one.byte() for part, one in tensors.items()})
    expected = np.outer(2.0 ** np.arange(-127, 128), [1, -0.5] * 16)
    np.testing.assert_array_equal(checkpoint.transposed(FUSED, 1, 255, 32).read("float32")[0], expected)


def test_fused_gate_and_up_with_a_scale_each(tmp_path):
    codes, scales = noise(3, 20, 64).to(torch.float8_e4m3fn), noise(3, 2, 1)
    weight = opened(tmp_path, fp8(None).config, {FUSED: codes, f"{FUSED}_scale_inv": scales}).weight(FUSED, 3, 20, 64)
    np.testing.assert_array_equal(weight.read("float32"), codes.float() * scales.repeat_interleave(10, 1))


def test_gptq_keeps_zero_points_only_where_they_say_something(tmp_path):
    for symmetric in (True, False):
        tensors, meant = gptq(symmetric=symmetric).write(NAME, noise(8, 64))
        weight = opened(tmp_path, gptq(symmetric=True).config, tensors).weight(NAME, 8, 64)
        assert (weight.encoding.groups.zeros, weight.input_order) == (not symmetric, None)
        np.testing.assert_array_equal(weight.read("float32"), meant)


def test_the_tensors_settle_the_order(tmp_path):
    ordered, plain = (compressed(ordered=ordered) for ordered in (True, False))
    uncalibrated = {f"{NAME}_g_idx": torch.full((64,), -1)}
    for form, config, more in [(ordered, plain.config, {}), (plain, ordered.config, uncalibrated)]:
        tensors, meant = form.write(NAME, noise(8, 64))
        np.testing.assert_array_equal(
            opened(tmp_path, config, tensors | more).weight(NAME, 8, 64).read("float32"), meant
        )


def test_layers_with_schemes_of_their_own(tmp_path):
    names = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down")]
    forms = [compressed(), compressed(bits=8, sides=(1, -1), symmetric=False), compressed("float", 8, (32, 32))]
    targets = "Linear", "re:.*(up|down)_proj$", "model.language_model.layers.0.mlp.down_proj"
    groups = {
        one: form.config["config_groups"]["group_0"] | {"targets": [one]}
        for one, form in zip(targets, forms, strict=True)
    }
    by_target = forms[0].config | {"format": "mixed-precision", "config_groups": groups}
    dynamic = {"+:.*up_proj": {"bits": 8, "group_size": 64}, ".*(up|down)_proj": {"bits": 3, "sym": False}}
    by_pattern = gptq().config | {"dynamic": dynamic}
    for config, own in [(by_target, forms), (by_pattern, [gptq(), gptq(8, 64), gptq(3, symmetric=False)])]:
        written = {name: form.write(name, noise(40, 128)) for name, form in zip(names, own, strict=True)}
        checkpoint = opened(tmp_path, config, {k: v for tensors, _ in written.values() for k, v in tensors.items()})
        for name, (_, meant) in written.items():
            np.testing.assert_allclose(checkpoint.weight(name, 40, 128).read("float32"), meant, rtol=0, atol=2e-6)


FORMS = {
    "fp8": fp8((32, 32)),
    "packed": compressed(symmetric=False, ordered=True),
    "bytes": compressed(bits=8, sides=(1, -1), symmetric=False, packed=False),
    "awq": awq(),
    "gptq": gptq(ordered=True),
    "mxfp4": mxfp4(),
}
DAMAGES = {
    "lost": lambda tensor: None,
    "short": lambda tensor: tensor[:-1],
    "narrow": lambda tensor: tensor[..., :-1],
    "flat": lambda tensor: tensor.flatten()[None, None, None],
    "retyped": lambda tensor: tensor.double(),
}


def problem(folder, config, tensors, name=NAME, shape=(64, 128)):
    with pytest.raises(StartupError) as caught:
        opened(folder, config, tensors).weight(name, *shape)
    assert "\n" not in str(caught.value)
    return str(caught.value).replace(str(folder), "")


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", FORMS)
def test_any_damaged_tensor_is_named(tmp_path, kind, damage):
    name, shape = (FUSED, (2, 64, 128)) if kind == "mxfp4" else (NAME, (64, 128))
    tensors, _ = FORMS[kind].write(name, noise(*shape))
    for victim in tensors:
        if victim.endswith("activation_scale") or (damage == "lost" and victim.endswith("_shape")):
            continue
        damaged = DAMAGES[damage](tensors[victim])
        changed = {key: one for key, one in (tensors | {victim: damaged}).items() if one is not None}
        said = problem(tmp_path, FORMS[kind].config, changed, name, shape)
        # Without its codes, nothing shows that the weight was quantized.
        assert victim in said or (victim.endswith(("_packed", "qweight", "_blocks")) and f"no tensor {name}" in said)


@pytest.mark.parametrize(("kind", "suffix"), [("gptq", "g_idx"), ("packed", "weight_g_idx")])
@pytest.mark.parametrize(
    ("group", "cause"),
    [
        (4, "names group 4, but the groups are 0 to 3"),
        (-1, "names group -1"),
        (2**31 - 1, "names group 2147483647"),
        (1, "gives groups of other sizes than the 32"),
    ],
)
def test_an_order_that_does_not_fit_the_groups(tmp_path, kind, suffix, group, cause):
    tensors, _ = FORMS[kind].write(NAME, noise(64, 128))
    tensors[victim := NAME.removesuffix("weight") + suffix][:40] = group
    assert f"{victim} {cause}" in problem(tmp_path, FORMS[kind].config, tensors)


def test_other_inconsistencies(tmp_path):
    tensors, _ = compressed().write(NAME, noise(64, 127))
    assert f"{NAME}_shape says [64, 127], but config.json implies [64, 128]" in problem(
        tmp_path, compressed().config, tensors
    )
    assert f"no tensor {NAME}, only {NAME}_packed" in problem(tmp_path, None, tensors)
    untargeted = compressed().config | {"config_groups": {}}
    assert f"{NAME}_packed is quantized, but is not among the targets" in problem(tmp_path, untargeted, tensors)
    tensors, _ = fp8().write(NAME, noise(64, 128))
    assert f"{NAME} is F8_E4M3; Baton loads" in problem(tmp_path, None, tensors)
    for dtype, name in [(torch.float8_e5m2, "F8_E5M2"), (torch.bfloat16, "BF16")]:
        retyped = tensors | {NAME: tensors[NAME].to(dtype)}
        assert f"{NAME} is {name}, but config.json implies F8_E4M3" in problem(tmp_path, fp8().config, retyped)
    tensors, _ = compressed(bits=8, packed=False).write(NAME, noise(64, 128))
    with pytest.raises(StartupError, match=f"{NAME} has values that do not fit the 4 bits"):
        opened(tmp_path, compressed(packed=False).config, tensors).weight(NAME, 64, 128).stored()


@pytest.mark.parametrize("kind", sorted(FORMS.keys() - {"mxfp4"}))
def test_a_config_that_claims_a_huge_matrix_allocates_nothing(tmp_path, kind):
    tensors, _ = FORMS[kind].write(NAME, noise(64, 128))
    tracemalloc.start()
    said = problem(tmp_path, FORMS[kind].config, tensors, shape=(64, 2**28))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "but config.json implies" in said and peak_bytes < 2**22


def test_a_file_that_is_cut_short(tmp_path):
    weight, path = (
        opened(tmp_path, awq().config, awq().write(NAME, noise(64, 128))[0]).weight(NAME, 64, 128),
        tmp_path / "model.safetensors",
    )
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(StartupError, match=r"incomplete: it ends before the end of '.*up_proj\.scales'"):
        Safetensors(tmp_path, Config({}))
    with pytest.raises(StartupError, match="changed or became unreadable while it was loading"):
        weight.stored()


def with_weights(**changes):
    group = compressed().config["config_groups"]["group_0"]
    return compressed().config | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "(bitsandbytes) are not supported; supported are awq, compressed-tensors"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "(modelopt, NVFP4)"),
        ({"bits": 4, "group_size": 64}, "(unknown method)"),
        (fp8().config | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (fp8().config | {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        (fp8((128, 16)).config, "weight_block_size gives groups of 16 inputs"),
        (fp8((0, 128)).config, "weight_block_size gives blocks of 0 outputs"),
        (fp8((128,)).config, "weight_block_size: Expected `array` of length 2"),
        (compressed().config | {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        (compressed().config | {"format": "marlin-24"}, "format='marlin-24'"),
        (compressed().config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed().config | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config rotates"),
        (compressed().config | {"ignore": ["re:("]}, "the pattern '(' cannot be used"),
        (
            compressed().config | {"ignore": ["re:" + "(.*)" * 12 + r"\1\2\3\4\5\6\7\8\9\d$"]},
            "cannot be used: regex timed out",
        ),
        (with_weights(type="float"), "float weights of 4 bits"),
        (with_weights(num_bits=16), "int weights of 16 bits"),
        (with_weights(group_size=16), "group_size gives groups of 16 inputs; supported are multiples of 32"),
        (with_weights(strategy="tensor_group"), "strategy='tensor_group'"),
        (with_weights(type="float", num_bits=8, symmetric=False), "symmetric=False"),
        (awq().config | {"version": "GEMV"}, "version='gemv'"),
        (awq().config | {"bits": 3}, "bits=3"),
        (awq().config | {"zero_point": False}, "zero_point=False"),
        (awq().config | {"backend": "llm-awq"}, "backend='llm-awq'"),
        (awq(0).config, "groups of 0 inputs"),
        (gptq(5).config, "bits=5"),
        (gptq(group=48).config, "groups of 48 inputs"),
        (gptq().config | {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (gptq().config | {"is_marlin_format": True}, "is_marlin_format=True"),
        (gptq().config | {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (gptq().config | {"dynamic": {"+:.*": {"bits": 7}}}, "bits=7"),
    ],
)
def test_what_the_config_shows_is_refused_without_any_weights(tiny, config, cause):
    with pytest.raises(StartupError) as caught:
        outline(json.loads((tiny("llama") / "config.json").read_text()) | {"quantization_config": config})
    assert cause in str(caught.value)
