"""The test suite's checks of the Triton kernels, on the device: odd shapes, every family and every dtype."""

import os
import subprocess
import sys
from pathlib import Path

from gpu_stages.trial import Trial

FOLDER = "tests/backends"


def run(trial: Trial) -> None:
    # The suite that runs a rehearsal runs these tests too, so a rehearsal only finds them.
    manner = (
        ["-v", "--numprocesses=auto", "--maxprocesses=12", "--dist=load"]
        if trial.on_gpu
        else ["-qq", "-n0", "--collect-only"]
    )
    command = [sys.executable, "-m", "pytest", "--tb=short", "-k", "triton", *manner, FOLDER]
    environment = {**os.environ, "BATON_TEST_GPU": str(int(trial.on_gpu))}
    root, output = Path(__file__).parents[2], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=root, env=environment, **output) as pytest:
        for line in filter(str.strip, pytest.stdout or ()):
            trial.say(line.rstrip())
    trial.verdict(pytest.returncode == 0, "the tests")
