"""What the benchmark scripts share."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx
from tokenizers import Tokenizer

from baton.backends.graph import Graph
from baton.bench.prompts import Prompts
from baton.models.hub import find_model
from baton.plan.costs import attending_of, weight_bytes_read

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATON = [sys.executable, "-m", "baton"]
HANDOFF = ["--prefill", "1", "--decode", "1"]
_SCRATCH = tempfile.TemporaryDirectory()


@dataclass
class Server:
    model: str
    url: str
    pid: int
    ready_s: float
    http: httpx.Client
    startup_log: str

    def workers(self) -> list[dict[str, Any]]:
        return list(self.http.get("/status").json()["workers"])

    def counter(self, name: str) -> int:
        return sum(worker["counters"][name] for worker in self.workers())

    def complete(self, prompt: list[int], max_tokens: int, **fields: object) -> dict[str, Any]:
        response = self.http.post("/v1/completions", json=_body(prompt, max_tokens, **fields))
        return dict(response.raise_for_status().json())

    def token_times(self, prompt: list[int], max_tokens: int, **fields: object) -> list[float]:
        """When each chunk of a stream came, in seconds from the request."""
        body, began = _body(prompt, max_tokens, stream=True, **fields), time.monotonic()
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.raise_for_status().iter_lines()
            return [time.monotonic() - began for line in lines if line.startswith("data: {")]

    def bench(self, *workloads: str) -> dict[str, dict[str, float]]:
        saved = Path(_SCRATCH.name, "run.json")
        command = [
            *BATON,
            "bench",
            self.url,
            "--tokenizer",
            self.model,
            "--json",
            str(saved),
            "--workloads",
            *workloads,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return dict(json.loads(saved.read_text())["figures"])


def _body(prompt: list[int], max_tokens: int, **fields: object) -> dict[str, object]:
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **fields}


@contextlib.contextmanager
def serve(*flags: str, model: str = MODEL, command: str = "serve") -> Iterator[Server]:
    began, passing_on = time.monotonic(), None
    with subprocess.Popen(
        [*BATON, command, model, "--port", "0", *flags], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            lines, log = process.stderr or iter(()), ""
            while not (found := re.search(r"serving .* (http://\S+)", log)):
                log += next(lines, "") or sys.exit(f"the server did not start:\n{log}")
            url, ready_s = found[1], time.monotonic() - began
            later_lines = (line for line in lines if "stopping" not in line)
            (passing_on := threading.Thread(target=lambda: list(map(sys.stderr.write, later_lines)))).start()
            # Past its limit, the pool closes and opens connections all the time, which many threads make slow.
            with httpx.Client(base_url=url, timeout=600, limits=httpx.Limits()) as http:
                http.get("/status").raise_for_status()
                yield Server(model, url, process.pid, ready_s, http, log)
        finally:
            process.terminate()
            if passing_on:
                passing_on.join()


@cache
def prompts() -> Prompts:
    tokenizer = Tokenizer.from_file(str(find_model(MODEL, bool) / "tokenizer.json"))
    return Prompts(lambda text: tokenizer.encode(text).ids)


def decode_bytes(graph: Graph, weight_bytes: int, cached_tokens: int = 192) -> int:
    """What a step of decode reads: its matrices, the experts that it chooses, and the cache.

    `weight_bytes` is all the weights as they are packed. The default length is the single workload's average.
    """
    table_bytes = sum(spec.size_bytes for spec in graph.weights if spec.use == "table")
    # Scales and padding.
    packing = (weight_bytes - table_bytes) / (sum(spec.size_bytes for spec in graph.weights) - table_bytes)
    page_bytes = sum(one.read_bytes * min(cached_tokens, one.reach_tokens) for one in attending_of(graph))
    return round(packing * weight_bytes_read(graph) + page_bytes + graph.state_bytes.get("state", 0))


def prefill_flops(graph: Graph, prompt_tokens: int = 2048) -> float:
    """For one token of a prompt, which on average attends to half of it."""
    attention = sum(one.multiply_adds * min(prompt_tokens / 2, one.reach_tokens) for one in attending_of(graph))
    return 2 * (sum(product.multiply_adds for product in graph.products(graph.storing_body)) + attention)


def limits() -> dict[str, float]:
    program = Path(_SCRATCH.name, "limits")
    if not program.exists():
        flags = ["-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["g++", *flags, Path(__file__).with_name("limits.cpp"), "-o", program], check=True)
    return dict(json.loads(subprocess.check_output(program)))
