"""The flags with which Ray adds and removes workers."""

import argparse
import math
from typing import TYPE_CHECKING, Any

from baton.core.errors import StartupError
from baton.deploy.options import MOST_WORKERS, Options

if TYPE_CHECKING:
    from baton.router.scaling import Limits

_SURPLUS_S = 300


def add_scaling_flags(parser: argparse.ArgumentParser) -> None:
    for role in "prefill", "decode":
        text = f"with --ray, add {role} workers up to this many as needed; --{role} is then the least"
        parser.add_argument(f"--max-{role}", type=int, metavar="N", help=text)
    text = f"how long an added worker must be spare before it is drained and removed (default: {_SURPLUS_S})"
    parser.add_argument("--scale-down-seconds", type=float, metavar="S", help=text)


class ScalingFlags:
    def __init__(self, arguments: dict[str, Any]) -> None:
        """Takes them out of `arguments`."""
        self._most_prefill, self._most_decode = arguments.pop("max_prefill"), arguments.pop("max_decode")
        self._surplus_s = arguments.pop("scale_down_seconds")

    def limits(self, options: Options, *, has_ray: bool) -> "Limits | None":
        if self._most_prefill is None and self._most_decode is None:
            if self._surplus_s is not None:
                raise StartupError("--scale-down-seconds needs --max-prefill or --max-decode")
            return None
        if not has_ray:
            raise StartupError("--max-prefill and --max-decode need --ray, which starts the workers")
        if not 1 <= (surplus_s := _SURPLUS_S if self._surplus_s is None else self._surplus_s) <= 86_400:
            raise StartupError(f"--scale-down-seconds must be from 1 to 86400, not {surplus_s:g}")

        from baton.router.router import TICK_S
        from baton.router.scaling import Bounds, Limits

        prefill = Bounds(*_checked("--max-prefill", options.prefill, self._most_prefill))
        decode = Bounds(*_checked("--max-decode", max(1, options.decode), self._most_decode))
        return Limits({"prefill": prefill, "decode": decode}, math.ceil(surplus_s / TICK_S), options.auto_roles)


def _checked(flag: str, least: int, most: int | None) -> tuple[int, int]:
    if most is not None and not least <= most <= MOST_WORKERS:
        raise StartupError(f"{flag} must be from {least}, which the server starts with, to {MOST_WORKERS}, not {most}")
    return least, least if most is None else most
