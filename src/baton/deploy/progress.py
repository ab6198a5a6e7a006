"""Shows how far the weights have loaded, once that has taken long enough for anyone to wonder."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.core.sizes import describe_bytes

_QUIET_S, _REDRAW_S = 3.0, 0.2
# A log gets a line when both have passed since the last.
_LINE_S, _LINE_SHARE = 5.0, 0.05
_logger = logging.getLogger("baton")


@contextmanager
def loading_progress(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and otherwise lines in the log. What it gives is to be told the bytes that are done."""
    # Not at the top, or every worker would import them.
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task(f"loading {describe_bytes(total_bytes)} of weights", total=total_bytes)
    due_s, due_bytes = time.monotonic() + _QUIET_S, 0.0

    def show(done_bytes: int) -> None:
        nonlocal due_s, due_bytes
        if (now := time.monotonic()) < due_s or done_bytes < due_bytes:
            return
        if bar.console.is_interactive:
            bar.start()
            bar.update(task, completed=done_bytes, refresh=True)
            due_s = now + _REDRAW_S
        else:
            sizes = f"{describe_bytes(done_bytes)} of {describe_bytes(total_bytes)}"
            _logger.info("loading the weights: %s (%d%%)", sizes, 100 * done_bytes // total_bytes)
            due_s, due_bytes = now + _LINE_S, done_bytes + _LINE_SHARE * total_bytes

    try:
        yield show
    finally:
        bar.live.stop()
