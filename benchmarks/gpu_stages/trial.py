"""What the stages of gpu.py share: their sizes, their checkpoints and their results."""

import contextlib
import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

# Imported late throughout, because a rehearsal has settings that numpy and Triton read when they are first imported.
if TYPE_CHECKING:
    from harness import Server

    from baton.backends.encoding import DType


class Sizes(NamedTuple):
    device: str
    dtype: "DType"
    # A family that is added to either has all its ops checked.
    op_shapes: list[str]
    expert_shapes: list[str]
    op_tokens: int
    served_shape: str
    prompt_tokens: int
    long_tokens: int
    output_tokens: int
    streams: int
    # Each with a layout from random_quantized.py.
    quantized_shapes: list[tuple[str, str]]
    quantizations: list[str]


_DENSE = ["llama-8b", "llama-70b", "gemma-4b", "granite-350m", "qwen3.5-0.8b", "gemma4-e2b"]
# The last takes about 100 GB of the host's memory, with its reference in fp32.
_WITH_EXPERTS = ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-20b", "glm-4.7-flash", "deepseek-v3"]
_QUANTIZED = [("llama-8b", "two levels"), ("llama-8b", "six bits"), ("qwen3-30b-a3b", "fp8"), ("gpt-oss-20b", "levels")]
REAL = Sizes(
    "cuda", "bfloat16", _DENSE, _WITH_EXPERTS, 2048, "llama-8b", 2048, 32_000, 256, 64, _QUANTIZED, ["int4", "int8"]
)
# Triton's interpreter multiplies bf16 wrongly.
TOY = Sizes("cpu", "float16", ["toy"], ["toy-experts"], 3, "toy", 256, 600, 16, 4, [("toy", "two levels")], ["int4"])


@dataclass
class Trial:
    sizes: Sizes
    folder: Path
    results: Path
    bandwidth_gb_per_s: float | None
    bf16_tflops: float | None
    failures: int = 0

    @property
    def on_gpu(self) -> bool:
        return self.sizes.device == "cuda"

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self.results.open("a") as results:
            print(line, file=results)

    def verdict(self, passed: bool, line: str) -> None:
        self.failures += not passed
        self.say(f"{'ok' if passed else 'FAILED'} {line}")

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[None]:
        """What goes wrong inside is a result, and what follows still runs."""
        try:
            yield
        except (Exception, SystemExit):
            self.verdict(False, f"{name}: {traceback.format_exc(-4)}")

    def apart(self, name: str, work: Callable[[], None], deadline_s: float) -> bool:
        """Whether all passed. It has a process of its own, so that a fault on the device spoils nothing else."""

        def run() -> None:
            os.setpgid(0, 0)
            faulthandler.dump_traceback_later(deadline_s - 1, file=sys.__stderr__)
            self.failures = 0
            with self.check(name):
                work()
            sys.exit(self.failures > 0)

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        try:
            process.join(deadline_s)
            if process.is_alive():
                self.verdict(False, f"{name}: it did not end within {deadline_s} s")
            elif process.exitcode not in (0, 1):
                self.verdict(False, f"{name}: its process ended with {process.exitcode}")
            return process.exitcode == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)

    def describe_device(self) -> str:
        import torch
        import triton

        name = torch.cuda.get_device_name() if self.on_gpu else "the CPU"
        return f"{name} with PyTorch {torch.__version__} and Triton {triton.__version__}"

    def checkpoint(self, shape: str, *, thin: bool = False) -> str:
        from random_checkpoint import write_checkpoint

        folder = self.folder / f"{shape}{'-thin' * thin}"
        # The tokenizer is written last.
        if not (folder / "tokenizer.json").exists():
            write_checkpoint(shape, str(folder), thin=thin)
        return str(folder)

    def in_transformers(self) -> Any:
        import transformers

        folder = self.checkpoint(self.sizes.served_shape)
        return transformers.AutoModelForCausalLM.from_pretrained(folder).to(self.sizes.device).eval()

    @contextlib.contextmanager
    def serve(self, *flags: str) -> Iterator["Server"]:
        from harness import serve

        folder = self.checkpoint(self.sizes.served_shape)
        self.release_memory()
        with serve("--device", self.sizes.device, *flags, model=folder) as server:
            self.say(f"ready in {server.ready_s:.0f} s with {' '.join(flags) or 'one worker'}")
            self.say(server.startup_log.rstrip())
            yield server

    def release_memory(self) -> None:
        import torch

        torch.cuda.empty_cache()


def fresh_prompt(length: int) -> list[int]:
    return random.choices(range(256, 2000), k=length)
