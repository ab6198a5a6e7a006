"""Checks and measures Baton on a GPU, in stages of at most 8 minutes each. It downloads nothing.

A stage goes on after a failure, and each result is written as soon as it is known.
"""

import argparse
import importlib
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

from gpu_stages.trial import REAL, TOY, Trial

# Most valuable first.
STAGES = ["ops", "answers", "speed", "experts", "quantized", "ranks", "tests"]
STAGE_DEADLINE_S = 480


def run_stage(name: str, trial: Trial) -> bool:
    stage = importlib.import_module(f"gpu_stages.{name}")

    def run() -> None:
        trial.say(f"\n{name}, on {trial.describe_device()}")
        stage.run(trial)

    return trial.apart(f"the stage {name}", run, STAGE_DEADLINE_S)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--results", type=Path, default=Path("gpu-results.txt"), help="the file to add them to")
    parser.add_argument("--rehearse", action="store_true", help="at toy sizes on the CPU, to try this script")
    parser.add_argument("--shape", default=None, help="of the served model, from random_checkpoint.py")
    parser.add_argument("--skip-tests", action="store_true", help="leave out the last stage")
    parser.add_argument("--bandwidth-gb-per-s", type=float, help="from the data sheet (default: measured)")
    parser.add_argument("--bf16-tflops", type=float, help="from the data sheet (default: measured)")
    given = parser.parse_args()
    # So that the running stage is ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    logging.getLogger("baton").addHandler(logging.FileHandler(given.results))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    if given.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", OPENBLAS_CORETYPE="Nehalem")
        # Once for all stages. With a GPU, an import that looked for it would spoil it for the forks.
        importlib.import_module("random_checkpoint")
    sizes = TOY if given.rehearse else REAL
    sizes = sizes._replace(served_shape=given.shape or sizes.served_shape)
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(sizes, Path(folder), given.results, given.bandwidth_gb_per_s, given.bf16_tflops)
        stages = [name for name in given.stages if not (given.skip_tests and name == "tests")]
        failed = [name for name in stages if not run_stage(name, trial)]
    trial.say(f"\nfailed: {', '.join(failed)}" if failed else "\nall passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
