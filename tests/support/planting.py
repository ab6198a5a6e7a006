"""The test's side of `plants/sitecustomize.py`."""

import os
from pathlib import Path

from support.engines import wait_until

KILLING_PROMPT, RAISING_PROMPT = [398] * 6, [399] * 6


class Plants:
    def __init__(self, folder):
        self._folder = folder
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent / "plants"), os.environ.get("PYTHONPATH")]))
        self.env = {**os.environ, "PYTHONPATH": path, "BATON_TEST_PLANTS": str(folder)}

    def turn_on(self, name):
        (self._folder / name).touch()

    def reached(self, place):
        wait_until((self._folder / f"reached-{place}").exists)

    def clear(self):
        for path in sorted(self._folder.iterdir()):
            path.unlink(missing_ok=True)
