"""Runs dry_gpu.py for each line that it reads, in a fork, so that the seconds of importing are spent once.

A line is a JSON list: the file for the output, and then the arguments. It is answered with the exit status.
"""

import contextlib
import json
import multiprocessing
import runpy
import sys
from pathlib import Path

# A dispatch mode imports it on first use.
import torch._dynamo  # noqa: F401
from triton.runtime.cache import triton_key


def run(output, *arguments):
    sys.argv[1:] = arguments
    with open(output, "w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(str(Path(__file__).with_name("dry_gpu.py")))


# It hashes the whole compiler, and remembers the result.
triton_key()
for line in sys.stdin:
    process = multiprocessing.get_context("fork").Process(target=run, args=json.loads(line))
    process.start()
    process.join()
    print(process.exitcode, flush=True)
