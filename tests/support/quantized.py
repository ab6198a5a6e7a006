"""Writes each quantized safetensors format, with none of the readers' code, and says what the files stand for.

A writer takes a tensor's name and values. It returns the tensors that replace it, and their values in fp32.
"""

import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from support.checkpoints import edit_json, edit_tensors

_LEFT_ALONE = re.compile(r"embed|wte|wpe|lm_head|\.gate\.|_gate\.w|router|conv1d|conv\.conv|_bias")
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Format(NamedTuple):
    config: dict
    write: Callable
    # Whether it turns what transformers holds as [inputs][outputs].
    transposes: bool = False
    # A pattern for the matrices that it leaves unquantized, beside those that all do.
    skips: str = "^$"


def pack(codes, bits):
    """Into 32-bit words along the last axis, bit by bit."""
    stream = (codes.numpy().astype(np.int64)[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (stream.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32))


def _largest(values, sides):
    """In each rectangle. A side of -1 is the whole."""
    sides = [length if side < 0 else side for side, length in zip(sides, values.shape[-2:], strict=True)]
    return torch.nn.functional.max_pool2d(values[None], sides, ceil_mode=True)[0].clamp(min=1e-3)


def _spread(grid, sides, shape):
    pairs = zip(sides, shape[-2:], strict=True)
    rows, columns = (torch.arange(length) // (length if side < 0 else side) for side, length in pairs)
    return grid[..., rows[:, None], columns].float()


def _floats(values, sides, dtype):
    scales = (_largest(values.abs(), sides) / 440).to(dtype)
    codes = (values / _spread(scales, sides, values.shape)).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * _spread(scales, sides, values.shape)


def _integers(values, bits, sides, symmetric, dtype, ordered):
    """Codes and zero points from 0, scales, each input's group, and the values."""
    inputs, top = values.shape[-1], 2**bits - 1
    # Matrices with one input have one order, as they do after calibration.
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)) if ordered else torch.arange(inputs)
    values = values[..., order]
    high, low = (_largest(one, sides) for one in ((values.abs(),) * 2 if symmetric else (values, -values)))
    scales = ((high + low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (low / scales).round().clamp(0, top)
    scale, zero = _spread(scales, sides, values.shape), _spread(zeros, sides, values.shape)
    codes, back = (values / scale + zero).round().clamp(0, top), order.argsort()
    group_of = (back // (inputs if sides[1] < 0 else sides[1])).int()
    return codes[..., back].int(), zeros.int(), scales, group_of, (scale * (codes - zero))[..., back]


def fp8(block=(128, 128), suffix="_scale_inv"):
    def write(name, values):
        codes, scales, meant = _floats(values, block or (-1, -1), torch.float32 if block else torch.bfloat16)
        scales = scales if block or values.dim() > 2 else scales.reshape(())
        unused = {name.removesuffix("weight") + "activation_scale": torch.ones(())}
        return {name: codes, name + suffix: scales} | unused, meant

    return Format({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}, write)


def compressed(kind="int", bits=4, sides=(1, 32), *, symmetric=True, ordered=False, packed=True, dtype=torch.float32):
    def write(name, values):
        if kind == "float":
            codes, scales, meant = _floats(values, sides, dtype)
            return {name: codes, f"{name}_scale": scales[..., 0] if sides == (-1, -1) else scales}, meant
        codes, zeros, scales, group_of, meant = _integers(values, bits, sides, symmetric, dtype, ordered)
        parts = {"_scale": scales} | ({"_g_idx": group_of} if ordered else {})
        if packed:
            parts |= {"_packed": pack(codes, bits), "_shape": torch.tensor(values.shape)}
        else:
            parts[""] = (codes - 2 ** (bits - 1)).to(torch.int8)
        if not symmetric:
            signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
            parts["_zero_point"] = pack(zeros.mT, bits).mT if packed and sides[0] == 1 else signed
        return {name + suffix: tensor for suffix, tensor in parts.items()}, meant

    strategy = {(-1, -1): "tensor", (1, -1): "channel"}.get(sides, "group" if sides[0] == 1 else "block")
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": symmetric}
    weights |= {"group": {"group_size": sides[1]}, "block": {"block_structure": sides}}.get(strategy, {})
    weights["actorder"] = "group" if ordered else "weight"
    form = "pack-quantized" if packed and kind == "int" else f"{kind}-quantized"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": ["lm_head"]}
    return Format(config, write)


def awq(group=32):
    def packed(values):
        by_input = torch.nn.functional.pad(values.T, (0, -len(values) % 8))
        return pack(by_input.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def write(name, values):
        codes, zeros, scales, _, meant = _integers(values, 4, (1, group), False, torch.float16, False)
        parts = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, meant

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    return Format(config, write, transposes=True)


def gptq(bits=4, group=32, *, symmetric=True, ordered=False, version=1):
    def write(name, values):
        codes, zeros, scales, group_of, meant = _integers(values, bits, (1, group), symmetric, torch.float16, ordered)
        stored_zeros = pack((zeros.T - int(version == 1)) % 2**bits, bits)
        parts = {"qweight": pack(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": group_of}
        return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}, meant

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": ordered}
    return Format(config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}), write, transposes=True)


def mxfp4():
    def write(name, values):
        blocks = values.unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-127)
        codes = ((blocks / 2**exponents)[..., None] - _FP4).abs().argmin(-1)
        tensors = {"_blocks": codes[..., 0::2] + 16 * codes[..., 1::2], "_scales": exponents[..., 0] + 127}
        return {name + part: one.byte() for part, one in tensors.items()}, (_FP4[codes] * 2**exponents).flatten(-2)

    return Format({"quant_method": "mxfp4"}, write, transposes=True, skips="self_attn")


def write_quantized(source, folder, form):
    """Two copies of a checkpoint: one in that format, and one with the same values in fp32."""
    stored, meant = {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        if values.dim() < 2 or _LEFT_ALONE.search(name) or re.search(form.skips, name):
            stored[name] = meant[name] = values
            continue
        turned = form.transposes and (".c_" in name or not name.endswith(".weight"))
        tensors, decoded = form.write(name, (values.mT if turned else values).float())
        stored |= {name: tensor.contiguous() for name, tensor in tensors.items()}
        meant[name] = (decoded.mT if turned else decoded).contiguous()
    quantized, plain = (shutil.copytree(source, folder / name) for name in ("quantized", "plain"))
    edit_tensors(quantized, lambda _: stored)
    edit_tensors(plain, lambda _: meant)
    edit_json(quantized / "config.json", quantization_config=form.config)
    return quantized, plain
