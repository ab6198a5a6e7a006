"""Terminals for strings that are written as they are, with no escapes."""

import contextlib
import re

from llguidance import regex_to_lark

from baton.text.calls.shared.shapes import Shape
from baton.text.lark import literal

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = r"\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DATE = rf"(\d{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?(Z|[+-]{_MINUTE})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BYTE, _GROUP = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]{1,4}"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_IN_URI = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_FORMATS = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|{_CLOCK_SPAN}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))]),
    "time": _TIME,
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//({_HOST}(:\d+)?)?([/?]{_IN_URI})?|/?[a-zA-Z0-9+]{_IN_URI})(#{_IN_URI})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def matching(pattern: str) -> str:
    """A schema's pattern may match anywhere, so text may lie on each side that has no anchor."""
    before = "" if re.search(r"(?<![\[\\])\^|\\A", pattern) else "TEXT "
    after = "" if re.search(r"(?<!\\)(\\\\)*(\$|\\z)", pattern) else " TEXT"
    return f"({before}/{regex_to_lark(pattern, 'dw')}/{after})" if pattern else "TEXT"


def unescaped(shape: Shape, free_text: str, *end_markers: str) -> str | None:
    """`free_text` is a terminal for what the notation can hold. A listed string is held only against the markers."""
    least, most = shape.bounds("minLength", "maxLength")
    parts = list(map(matching, _patterns(shape)))
    if shape.constants is None:
        if least or most is not None:
            parts.append(f"/(?s:.){{{least},{'' if most is None else most}}}/")
        return " & ".join([free_text, *parts]) if most is None or least <= most else None
    texts = [text for text in listed_strings(shape) if not any(marker in text for marker in end_markers)]
    return " & ".join([f"({' | '.join(map(literal, texts))})", *parts]) if texts else None


def listed_strings(shape: Shape) -> list[str]:
    """Without those that are seen not to fit, since a list of which nothing fits would be a dead end."""
    least, most = shape.bounds("minLength", "maxLength")
    texts = [one for one in shape.constants or () if isinstance(one, str)]
    for pattern in _patterns(shape):
        with contextlib.suppress(re.error):
            texts = [text for text in texts if re.search(pattern, text)]
    return [text for text in texts if len(text) >= least and (most is None or len(text) <= most)]


def _patterns(shape: Shape) -> list[str]:
    formats = [f"^({_FORMATS[name]})$" for name in map(str, shape.every("format")) if name in _FORMATS]
    return [*map(str, shape.every("pattern")), *formats]
