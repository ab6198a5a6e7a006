"""Keeps the garbage collector out of a server's way."""

import gc


def collect_rarely() -> None:
    """Imports keep what they allocate, and counting frees what a token does, so frequent collections find nothing."""
    gc.set_threshold(50_000)
