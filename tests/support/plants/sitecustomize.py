"""Lets a test hold a real worker at an exact point, or make it fail there, without a hook in the product.

Python imports this in each process that has its folder on the path. A plant is on while its file exists.
"""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path

# This file hides the one that would import it.
import quick_start  # noqa: F401

KILLING_TOKEN, RAISING_TOKEN = 398, 399


def _plant(folder):
    from baton.core.request import Token
    from baton.runner import runner
    from baton.store.folder import Folder
    from baton.transport import pages

    run_step, pull_pages = runner.run_step, pages.pull_pages

    def is_on(name):
        return (folder / name).exists()

    def holds(span):
        # An export's sequence is named after its transfer.
        place = "export" if "/" in span.sequence_id else "step"
        for gate in folder.glob(f"hold-{place}-from-*"):
            if span.start >= int(gate.name.rpartition("-")[2]):
                (folder / f"reached-{place}").touch()
                return True
        return False

    scripts = {}

    def recite(span, tokens):
        """Each sequence takes the next script in the place of what the model says, and leaves its prompt."""
        if span.sequence_id not in scripts and (path := min(folder.glob("script-*"), default=None)):
            scripts[span.sequence_id] = dict(enumerate(json.loads(path.read_text()), span.report_from))
            path.unlink()
            (folder / path.name.replace("script", "prompt")).write_text(json.dumps(span.history[: span.report_from]))
        script = scripts.get(span.sequence_id, {})
        tokens[:] = [Token(script.get(at, one.id)) for at, one in zip(span.reported_positions, tokens, strict=True)]

    def planted_step(executor, plan):
        while any(map(holds, plan)) and not executor.interrupted:
            time.sleep(0.005)
        if is_on("slow"):
            time.sleep(0.01)
        if is_on("poison"):
            if any(span.tokens[:2] == [KILLING_TOKEN] * 2 for span in plan):
                os.kill(os.getpid(), signal.SIGKILL)
            if any(span.tokens[:2] == [RAISING_TOKEN] * 2 for span in plan):
                raise ValueError("planted")
        result = run_step(executor, plan)
        for span in plan if is_on("scripted") else ():
            if tokens := result.tokens.get(span.sequence_id):
                recite(span, tokens)
        return result

    async def planted_pull(*arguments):
        while is_on("hold-copy"):
            (folder / "reached-copy").touch()
            await asyncio.sleep(0.005)
        await pull_pages(*arguments)

    async def planted_accept(way, sock, accept=pages.Lending.accept):
        if is_on("unmappable"):
            raise ConnectionError("no peer access")
        return await accept(way, sock)

    def planted_disk_task(disk, task, do=Folder.do):
        while is_on("hold-disk"):
            time.sleep(0.005)
        if is_on("slow-disk"):
            time.sleep(0.2)
        return do(disk, task)

    def planted_rename(source, target, rename=os.rename):
        while is_on("hold-rename") and str(source).endswith(".part"):
            (folder / "reached-rename").touch()
            time.sleep(0.005)
        rename(source, target)

    Folder.do, os.rename = planted_disk_task, planted_rename
    runner.run_step, pages.pull_pages, pages.Lending.accept = planted_step, planted_pull, planted_accept


def _plant_in_front(folder):
    from baton.engine.front import FrontEngine

    def planted_activity(engine, activity=FrontEngine.activity):
        while (folder / f"busy-{os.getpid()}").exists():
            sum(range(30_000))
            time.sleep(0.005)
        return activity(engine)

    FrontEngine.activity = planted_activity


_SERVES_HTTP = not {"serve", "router", "baton.serve.fronts.process"}.isdisjoint(sys.orig_argv)
if _SERVES_HTTP and Path(os.environ["BATON_TEST_PLANTS"], "patient").exists():
    from baton.serve import connection

    connection.QUIET_S = 600
if "baton.serve.fronts.process" in sys.orig_argv:
    _plant_in_front(Path(os.environ["BATON_TEST_PLANTS"]))
if "baton.node.process" in sys.orig_argv:
    _plant(Path(os.environ["BATON_TEST_PLANTS"]))
