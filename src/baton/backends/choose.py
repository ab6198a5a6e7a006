"""Chooses the backend, and finds the GPUs that it may use."""

import ctypes
import json
import logging
import os
import subprocess
import sys
from importlib.machinery import PathFinder

from baton.backends.backend import Gpu
from baton.backends.cpu.backend import NativeBackend, instruction_sets
from baton.backends.torch.backend import TorchBackend
from baton.core.errors import StartupError

AnyBackend = NativeBackend | TorchBackend

_INSTALL = 'install the extra with pip install ".[torch]"'
_PROBE_DEADLINE_S = 120
_logger = logging.getLogger("baton")


def needs_native(backend: str | None) -> str:
    """The setting that asks for the native CPU kernels, if any does."""
    settings = {"--backend native": backend == "native", "BATON_ISA": os.environ.get("BATON_ISA")}
    return next((name for name, given in settings.items() if given), "")


def choose_backend(device: str, backend: str | None, same_bits: bool = False) -> AnyBackend:
    """From the flags of these names."""
    native_only = needs_native(backend)
    wants_torch = "--device cuda" if device == "cuda" else "--backend torch" if backend == "torch" else ""
    if native_only and wants_torch:
        raise StartupError(f"{native_only} runs on the native CPU kernels only, so it cannot go with {wants_torch}")
    if wants_torch and not is_installed("torch"):
        raise StartupError(f"{wants_torch} needs PyTorch: {_INSTALL}")
    free_bytes = [] if native_only or device == "cpu" else _find_gpus(required=device == "cuda")
    if free_bytes or (wants_torch and os.environ.get("TRITON_INTERPRET") == "1"):
        return TorchBackend("triton", tuple(Gpu(ordinal, free) for ordinal, free in enumerate(free_bytes)))
    return TorchBackend("torch") if wants_torch else NativeBackend(_instruction_set(), same_bits=same_bits)


def _instruction_set() -> str:
    usable = instruction_sets()
    if (chosen := os.environ.get("BATON_ISA") or usable[0]) not in usable:
        raise StartupError(f"BATON_ISA is {chosen!r}, but the kernels that this CPU runs are {', '.join(usable)}")
    return chosen


def _find_gpus(*, required: bool) -> list[int]:
    if not _driver_sees_a_gpu():
        if required:
            raise StartupError(
                "--device cuda found no NVIDIA GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu"
            )
        return []
    free_bytes: list[int] = []
    problem = f"PyTorch or Triton is missing: {_INSTALL}"
    if is_installed("torch") and is_installed("triton"):
        free_bytes, problem = _probe()
    if required and not free_bytes:
        raise StartupError(f"--device cuda cannot use the GPU, because {problem}")
    if not free_bytes:
        _logger.warning("running on the CPU although there is a GPU, because %s", problem)
    return free_bytes


def _probe() -> tuple[list[int], str]:
    """With what to say if there are none."""
    command, path = [sys.executable, "-P", "-m", "baton.backends.torch.probe"], os.pathsep.join(filter(None, sys.path))
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": path}, timeout=_PROBE_DEADLINE_S
        )
    except subprocess.TimeoutExpired:
        return [], f"it did not answer within {_PROBE_DEADLINE_S} s"
    if result.returncode:
        cause = next((line for line in reversed(result.stderr.splitlines()) if "Error" in line), "it crashed")
        return [], f"PyTorch failed on it: {cause}"
    free_bytes = json.loads(result.stdout.splitlines()[-1])
    return free_bytes, "this PyTorch has no CUDA for this driver: install a build that has"


def _driver_sees_a_gpu() -> bool:
    """Quick where there is none, which importing PyTorch is not."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(count)) and count.value > 0


def is_installed(package: str) -> bool:
    """By the path, because the server hides PyTorch from its own imports."""
    return PathFinder.find_spec(package) is not None
