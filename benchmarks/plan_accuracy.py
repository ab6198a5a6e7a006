"""`baton plan` against `baton bench`, each prediction calibrated just before its measurement."""

import json
import subprocess
import tempfile
from pathlib import Path

from harness import BATON, HANDOFF, MODEL, serve

# Requests a second, how many, and tokens in and out.
WORKLOADS = {"short": (0.5, 16, 128, 64), "long prompts": (0.15, 8, 768, 24), "saturated": (4, 24, 64, 96)}
FIGURES = "output_tokens_per_s", "median_first_token_ms", "median_per_token_ms"
SHARED = ["--target-itl-ms", "250"]


def saved_by(*words: str) -> dict:
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([*BATON, *words, "--json", file.name], check=True, capture_output=True)
        return json.loads(Path(file.name).read_text())


for prefill, layout in enumerate(([], HANDOFF)):
    with serve(*layout, *SHARED) as server:
        for name, (rate, requests, tokens_in, tokens_out) in WORKLOADS.items():
            flags = ["--requests", str(requests), "--input-tokens", str(tokens_in), "--output-tokens", str(tokens_out)]
            plan = saved_by("plan", MODEL, "--workers", str(1 + prefill), "--rate", str(rate), *flags, *SHARED)
            predicted = next(one for one in plan["layouts"] if one["prefill"] == prefill)
            (measured,) = saved_by("bench", server.url, "--rates", str(rate), *flags)["figures"].values()
            cells = (
                f"{predicted[one]:.1f} for {measured[one]:.1f} ({predicted[one] / measured[one] - 1:+.0%})"
                for one in FIGURES
            )
            print(f"{'1 + 1' if prefill else 'one worker'}, {name}:", *cells, sep="  ", flush=True)
