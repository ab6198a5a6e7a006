"""Compiles, for each architecture given, the variants of some kernels that checkpoints launch. Prints JSON Lines.

It needs no GPU, but it has to be a process without the interpreter.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from baton.backends.layout import WeightLayout
from baton.backends.torch import executor
from baton.models.loader import load_model

variants = {}


def record(kernel, *arguments, grid, warmup, **keywords):
    constants = {name: value for name, value in keywords.items() if name in kernel.arg_names}
    options = {name: value for name, value in keywords.items() if name not in constants}
    signature, hints = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        number = value.data_ptr() if isinstance(value, torch.Tensor) else value
        # As a launch does it: None and 1 become constants, and multiples of 16 are known to be so.
        special = type(number) is int and not parameter.do_not_specialize
        if value is None or (special and number == 1):
            constants[parameter.name] = value
            continue
        signature[parameter.name] = mangle_type(value) if isinstance(value, torch.Tensor | float) else "i32"
        if special and number % 16 == 0:
            hints[index,] = [["tt.divisibility", 16]]
    # Widths make many variants of the same code.
    kind = {name: value for name, value in constants.items() if name not in ("OUTPUTS", "INPUTS", "SPLIT", "SPLITS")}
    variants[repr((kernel.__name__, signature, kind))] = ASTSource(kernel, signature, constants, hints), options


def as_on_a_gpu(graph, memory, device, narrow_types, *rest, tensors=executor.Tensors):
    return tensors(graph, memory, device, {torch.float16, torch.bfloat16}, *rest)


JITFunction.run, executor.Tensors = record, as_on_a_gpu
for folder in sys.argv[3:]:
    model = load_model(folder)
    sizes = {"max_rows": 128, "max_spans": 32, "max_length": 2048, "page_tokens": 16, "vocab_size": 400}
    weights, _ = WeightLayout(model.graph).store(model.weights)
    pools = dict.fromkeys(model.graph.state_bytes, 2)
    executor.TorchExecutor(
        model.graph, weights, device="cpu", triton=True, threads=1, pool_sizes=pools, **sizes
    ).warm_up()
for source, options in (one for one in variants.values() if one[0].name in sys.argv[2].split(",")):
    for architecture in sys.argv[1].split(","):
        kernel = triton.compile(source, GPUTarget("cuda", int(architecture), 32), options)
        facts = {"cubin_bytes": len(kernel.asm["cubin"]), "shared_bytes": kernel.metadata.shared}
        print(
            json.dumps({"name": source.name, "sm": architecture, "tensor_cores": "mma" in kernel.asm["ptx"], **facts})
        )
