import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import REAL_MODEL
from support.engines import Server

PRINTS = {
    "offline.py": "Paris",
    "stream.py": "Paris",
    "extract.py": "Capital(city='Paris'",
    "survive_a_crash.py": "identical: True",
    # This model is too small to call a tool. `tests/api/test_real_tools.py` has one that does.
    "tool_loop.py": "answer: ",
    "policy_gradient.py": "step 1: reward",
}


@pytest.fixture(scope="module")
def server():
    with Server(REAL_MODEL) as server:
        yield server


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.parent.glob("examples/*.py")), ids=lambda path: path.name)
def test_it_runs(server, path):
    # The trainer has an engine of its own, and takes a number of steps.
    argument = "1" if path.name == "policy_gradient.py" else server.url
    assert PRINTS[path.name] in subprocess.check_output([sys.executable, path, argument], text=True)
