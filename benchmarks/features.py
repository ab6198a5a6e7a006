"""What the handoff, speculation, a long context, adapters and new weights cost or gain, beside their baselines.

usage: features.py [NAME...]
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import HANDOFF, MODEL, Server, limits, prompts, serve

from baton.backends.cpu.backend import NativeBackend, instruction_sets
from baton.bench.prompts import STORY
from baton.models.hub import find_model
from baton.models.loader import load_model


def decode_s(server: Server, prompt: list[int], tokens: int, **fields: object) -> float:
    times_s = server.token_times(prompt, tokens, **fields)
    return times_s[-1] - times_s[0]


def handoff() -> None:
    """One thread computes the prompt in each case."""
    with serve("--threads", "1") as local, serve(*HANDOFF) as shm, serve(*HANDOFF, "--transport", "tcp") as tcp:
        rounds = [[one.token_times(prompts().fresh(1024), 1)[0] for one in (local, shm, tcp)] for _ in range(5)]
        local_s, *handed_s = map(statistics.median, zip(*rounds, strict=True))
        for name, server, total_s in zip(("shm", "tcp"), (shm, tcp), handed_s, strict=True):
            # The machine's drift is larger than the effect, so the server's own timeline is given too.
            timelines = [one["phases"] for one in server.http.get("/activity").json()["requests"]]
            added_s = statistics.median(sum(p["seconds"] for p in one if p["phase"] != "prefill") for one in timelines)
            print(
                f"first token of 1,024 over {name}: {total_s / local_s - 1:+.1%} on {local_s:.2f} s local; "
                f"{1000 * added_s:.0f} ms ({added_s / total_s:.1%}) outside prefill"
            )


def speculation() -> None:
    passage = STORY.split("\n\n")[0]
    chat = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}".format
    edit = chat(f"Copy this text, but change nine to ten.\n\n{passage}", "The ferry left")
    tasks = {
        "copy and edit": (edit, 0),
        "explain": (chat("Explain how vaccines work.", ""), 0),
        "story, sampled": (chat("Write a story about a dragon.", ""), 0.8),
    }
    with serve() as plain, serve("--speculative-tokens", "8") as drafting:
        for name, (text, temperature) in tasks.items():
            prompt, fields = prompts().encode(text), {"temperature": temperature, "seed": 1}
            ratios = [
                decode_s(plain, prompt, 96, **fields) / decode_s(drafting, prompt, 96, **fields) for _ in range(5)
            ]
            print(f"speculation, {name}: {statistics.median(ratios):.2f}x")


def long_context() -> None:
    backend, prompt = NativeBackend(instruction_sets()[0]), prompts().fresh(8000)
    for page_type in ("int16", "int8"):
        graph = backend.paged(load_model(MODEL).graph, page_type)
        step_bytes = backend.layout(graph).total_bytes + 8032 * graph.state_bytes["full"]
        with serve("--kv-cache-dtype", page_type) as server:
            for _ in range(3):
                rate = 64 / decode_s(server, prompt, 65)
                share = rate * step_bytes / 1e9 / limits()["read_gb_per_s"]
                print(f"decode at 8,000 tokens in {page_type}: {rate:.1f} tokens/s, {share:.0%} of the bandwidth limit")


def write_adapters(root: str, count: int) -> list[str]:
    """Of rank 16, on every linear layer."""
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    for name in (names := [f"adapter{index}" for index in range(count)]):
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).save_pretrained(Path(root, name))
    return names


def adapters() -> None:
    def batch_s(server: Server, names: list[str]) -> float:
        """Sixteen streams, of 128 tokens in and 128 out."""
        began = time.monotonic()
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(
                    lambda name: server.complete(prompts().fresh(128), 128, model=name), names * (16 // len(names))
                )
            )
        return time.monotonic() - began

    with tempfile.TemporaryDirectory() as root:
        names = write_adapters(root, 8)
        modules = (f"{name}={root}/{name}" for name in names)
        with serve() as plain, serve("--enable-lora", "--lora-modules", *modules) as adapting:
            cases = {"no adapter": [MODEL], "one adapter": names[:1], "eight adapters": names}
            rounds = [
                [batch_s(plain, [MODEL]), *(batch_s(adapting, some) for some in cases.values())] for _ in range(5)
            ]
    for index, case in enumerate(cases, 1):
        ratio = statistics.median(times_s[index] / times_s[0] for times_s in rounds)
        print(f"16 streams with --enable-lora and {case}: {ratio - 1:+.1%} time")


def new_weights() -> None:
    with serve(*HANDOFF) as server:
        body = {"model_path": str(find_model(MODEL, bool))}
        replies = [server.http.post("/update_weights_from_disk", json=body).raise_for_status() for _ in range(5)]
    print(f"an update of the weights takes {statistics.median(one.elapsed.total_seconds() for one in replies):.2f} s")


for benchmark in (handoff, speculation, long_context, adapters, new_weights):
    if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
        benchmark()
