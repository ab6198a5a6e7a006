"""The test's side of `plants/sitecustomize.py`."""

import contextlib
import os
from pathlib import Path

import pytest

from support.engines import wait_until

KILLING_PROMPT, RAISING_PROMPT = [398] * 6, [399] * 6


class Plants:
    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent / "plants"), os.environ.get("PYTHONPATH")]))
        self.env = {**os.environ, "PYTHONPATH": path, "BATON_TEST_PLANTS": str(folder)}

    @contextlib.contextmanager
    def in_workers(self):
        """For the workers of an engine in this process, which get its import path."""
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path(__file__).parent / "plants")
            patch.setenv("BATON_TEST_PLANTS", str(self.folder))
            yield

    def turn_on(self, name):
        (self.folder / name).touch()

    def reached(self, place):
        wait_until((self.folder / f"reached-{place}").exists)

    def clear(self):
        for path in sorted(self.folder.iterdir()):
            path.unlink(missing_ok=True)
