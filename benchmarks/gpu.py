"""Runs the device tests, and then measures a random checkpoint shaped like Llama 3.1 8B. It downloads nothing.

usage: gpu.py [--skip-tests] [--shape SHAPE] [--bandwidth-gb-per-s X] [--bf16-tflops X]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from harness import decode_bytes, prefill_flops, serve
from random_checkpoint import SHAPES, write_checkpoint

from baton.backends.layout import WeightLayout
from baton.models.loader import load_model

TESTS = ["tests/test_kernels.py", "tests/test_sampling.py", "tests/test_torch.py"]


def seconds(work: Callable[[], object], times: int) -> float:
    work()
    torch.cuda.synchronize()
    began = time.monotonic()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return (time.monotonic() - began) / times


def measured_limits() -> tuple[float, float]:
    """What PyTorch reaches in a large copy, in GB/s, and in a large bf16 product, in TFLOPS."""
    block, matrix = (
        torch.zeros(1 << 30, dtype=torch.uint8, device="cuda"),
        torch.randn(8192, 8192, device="cuda").bfloat16(),
    )
    return 2 * len(block) / seconds(block.clone, 20) / 1e9, 2 * 8192**3 / seconds(lambda: matrix @ matrix, 20) / 1e12


def transformers_batch_rate(shape: str, folder: str) -> float:
    model = write_checkpoint(shape, folder)
    prompts = torch.randint(256, 30_000, (16, 128), device=model.device)
    settings = {"min_new_tokens": 128, "max_new_tokens": 128, "do_sample": False, "pad_token_id": 0}
    return 16 * 128 / seconds(lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings), 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--bandwidth-gb-per-s", type=float, help="from the data sheet (default: measured)")
    parser.add_argument("--bf16-tflops", type=float, help="from the data sheet (default: measured)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU and a PyTorch with CUDA")
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses=6", "--dist=load", "-k", "triton or torch", *TESTS]
    root, environment = Path(__file__).parent.parent, {**os.environ, "BATON_TEST_GPU": "1"}
    status = 0 if arguments.skip_tests else subprocess.run(command, cwd=root, env=environment).returncode
    bandwidth, tflops = measured_limits()
    bandwidth, tflops = arguments.bandwidth_gb_per_s or bandwidth, arguments.bf16_tflops or tflops
    with tempfile.TemporaryDirectory() as folder:
        theirs, graph = transformers_batch_rate(arguments.shape, folder), load_model(folder).graph
        torch.cuda.empty_cache()
        with serve("--device", "cuda", model=folder) as server:
            figures = server.bench("single", "prefill", "batch")
    decode, prefill = figures["single"]["decode_tokens_per_s"], figures["prefill"]["prompt_tokens_per_s"]
    batch, token_bytes = figures["batch"]["output_tokens_per_s"], decode_bytes(graph, WeightLayout(graph).total_bytes)
    if not (arguments.bandwidth_gb_per_s and arguments.bf16_tflops):
        print("A limit that was not given is what PyTorch reaches here, which is below the data sheet's.")
    print(f"{torch.cuda.get_device_name()}, ready in {server.ready_s:.0f} s")
    print(f"single: {decode:.1f} tokens/s, {decode * token_bytes / 1e9 / bandwidth:.0%} of {bandwidth:.0f} GB/s")
    print(
        f"prefill: {prefill:.0f} tokens/s, {prefill * prefill_flops(graph) / 1e12 / tflops:.0%} of {tflops:.0f} TFLOPS"
    )
    print(f"batch: {batch:.0f} tokens/s, {batch / theirs:.1f}x the {theirs:.0f} of transformers")
    return status


sys.exit(main())
