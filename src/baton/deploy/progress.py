"""Shows how far a job has got, once that has taken long enough for anyone to wonder."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from baton.core.sizes import describe_bytes

_QUIET_S, _REDRAW_S = 3.0, 0.2
# A log gets a line when both have passed since the last.
_LINE_S, _LINE_SHARE = 5.0, 0.05
_logger = logging.getLogger("baton")


def loading_progress(total_bytes: int) -> AbstractContextManager[Callable[[int], None]]:
    return progress("loading the weights", total_bytes, describe_bytes)


@contextmanager
def progress(what: str, total: int, describe: Callable[[int], str]) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and otherwise lines in the log. What it gives is to be told how much is done."""
    # Not at the top, or every worker would import them.
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(what, total=total)
    due_s, due = time.monotonic() + _QUIET_S, 0.0

    def show(done: int) -> None:
        nonlocal due_s, due
        if (now := time.monotonic()) < due_s or done < due:
            return
        line = f"{what}: {describe(done)} of {describe(total)}"
        if bar.console.is_interactive:
            bar.start()
            bar.update(task, description=line, completed=done, refresh=True)
            due_s = now + _REDRAW_S
        else:
            line += f" ({100 * done // total}%)"
            # A program that has set up no logging would drop the line.
            _logger.info(line) if _logger.hasHandlers() else bar.console.out(line, highlight=False)
            due_s, due = now + _LINE_S, done + _LINE_SHARE * total

    try:
        yield show
    finally:
        bar.live.stop()
