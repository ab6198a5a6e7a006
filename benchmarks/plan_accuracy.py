"""`baton plan` against `baton bench`, each prediction calibrated just before its measurement."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from harness import BATON, HANDOFF, MODEL, serve

# Requests a second, how many, and tokens in and out.
WORKLOADS = {"short": (0.5, 16, 128, 64), "long": (0.15, 8, 768, 24), "saturated": (4, 24, 64, 96)}
LAYOUTS = {"one": [], "1+1": HANDOFF}
FIGURES = "output_tokens_per_s", "median_first_token_ms", "median_per_token_ms"


def saved_by(*words: str) -> dict:
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run([*BATON, *words, "--json", file.name], check=True, capture_output=True)
        return json.loads(Path(file.name).read_text())


parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both `baton serve` and `baton plan`.")
parser.add_argument("model", nargs="?", default=MODEL)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
parser.add_argument("--scale", type=float, default=1, help="of the rate and the number of requests, for a slower model")
arguments, others = parser.parse_known_args()
model, shared = arguments.model, ["--target-itl-ms", "250", *others]

for layout in arguments.layouts:
    prefill = int(bool(LAYOUTS[layout]))
    with serve(*LAYOUTS[layout], *shared, model=model) as server:
        for name in arguments.workloads:
            rate, requests, tokens_in, tokens_out = WORKLOADS[name]
            rate, requests = rate * arguments.scale, max(1, round(requests * arguments.scale))
            flags = ["--requests", str(requests), "--input-tokens", str(tokens_in), "--output-tokens", str(tokens_out)]
            plan = saved_by("plan", model, "--workers", str(1 + prefill), "--rate", str(rate), *flags, *shared)
            predicted = next(one for one in plan["layouts"] if one["prefill"] == prefill)
            (measured,) = saved_by("bench", server.url, "--rates", str(rate), *flags)["figures"].values()
            cells = (
                f"{predicted[one]:.1f} for {measured[one]:.1f} ({predicted[one] / measured[one] - 1:+.0%})"
                for one in FIGURES
            )
            print(f"{layout}, {rate:g} requests/s of {tokens_in} and {tokens_out}:", *cells, sep="  ", flush=True)
