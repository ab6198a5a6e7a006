"""Reads values that are written much as in Python or JavaScript, and passes them on as JSON."""

import json
import re
import sys
from typing import NamedTuple

from baton.text.calls.shared.types import ArgumentTypes, ValueType, quoted
from baton.text.scanner import Reading, Scanner, Take

_CLOSERS = {"{": "}", "[": "]", "(": "]"}
_ENDS = ",", ")", "]", "}"
_SEPARATORS = re.compile(r"[\s,]*")
_ESCAPES = dict(zip("\\'\"/abfnrtv", "\\'\"/\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class Literals(NamedTuple):
    scanner: Scanner
    # The marker that ends the call, whatever is still open.
    closer: str = ""
    # Between two of these, nothing is escaped.
    raw_quote: str = ""

    def read(self, opened: str, take: Take, types: ArgumentTypes | None = None) -> Reading[None]:
        """From after the bracket `opened`. It makes the best of any text, and leaves open only what was cut short."""
        scanner, closers, first = self.scanner, [_CLOSERS[opened]], True
        take(opened.replace("(", "["))
        while closers:
            yield from scanner.run(_SEPARATORS)
            if (yield from scanner.is_cut_within(0)):
                return
            if (yield from scanner.skip(*_ENDS)) or (yield from self._at_end()):
                take(closers.pop())
                first = False
                continue
            take("" if first else ", ")
            kind = None
            if closers[-1] == "}":
                key = yield from self._key()
                if (yield from scanner.is_cut_within(0)):
                    return
                take(f"{quoted(key)}: ")
                kind = types.of(key) if types and len(closers) == 1 else None
            if first := bool(bracket := (yield from scanner.skip_after_spaces(*_CLOSERS))):
                closers.append(_CLOSERS[bracket])
                take(bracket.replace("(", "["))
            else:
                yield from self._scalar(take, kind or ValueType())

    def _at_end(self) -> Reading[bool]:
        return not (yield from self.scanner.peek()) or bool((yield from self.scanner.ahead(self.closer)))

    def _key(self) -> Reading[str]:
        if quote := (yield from self.scanner.skip(self.raw_quote, '"', "'")):
            key = yield from self._whole_string(quote)
        else:
            key = (yield from self.scanner.text_until(":", "=", *_ENDS, self.closer)).strip()
        yield from self.scanner.skip_after_spaces(":", "=")
        return key

    def _scalar(self, take: Take, kind: ValueType) -> Reading[None]:
        quote = yield from self.scanner.skip(self.raw_quote, '"', "'")
        if quote and "string" in kind.types:
            take('"')
            closed = yield from self._string(quote, lambda text: take(_escaped(text)))
            take('"' if closed or not self.scanner.cut_short else "")
            return
        text = yield from (self._whole_string(quote) if quote else self.scanner.text_until(*_ENDS, self.closer))
        if (yield from self.scanner.is_cut_within(0)):
            return
        text = text if quote else text.strip() or "null"
        # Where strings have quotes, a bare null is no string.
        take(kind._replace(types=kind.types | {"null"}).as_json(text) or f'"{_escaped(text)}"')

    def _whole_string(self, quote: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self._string(quote, pieces.append)
        # Joins the halves of a character that came as two escapes.
        return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _string(self, quote: str, take: Take) -> Reading[bool]:
        """Returns whether it was closed."""
        scanner = self.scanner
        if quote == self.raw_quote:
            yield from scanner.until((quote,), take)
            return bool((yield from scanner.skip(quote)))
        while (yield from scanner.until((quote, "\\"), take)):
            if (yield from scanner.character()) != quote:
                escaped = yield from self._escape()
                take("" if (yield from scanner.is_cut_within(0)) else escaped)
                continue
            # Templates do not escape a quote inside a string, so it closes only where something may follow.
            spaces = yield from scanner.spaces()
            if (yield from scanner.ahead(":", "=", *_ENDS)) or (yield from self._at_end()):
                return True
            take(quote + spaces)
        return False

    def _escape(self) -> Reading[str]:
        if (letter := (yield from self.scanner.character())) not in _HEX_DIGITS:
            return _ESCAPES.get(letter, f"\\{letter}")
        digits = ""
        while len(digits) < _HEX_DIGITS[letter] and (
            digit := (yield from self.scanner.skip(*"0123456789abcdefABCDEF"))
        ):
            digits += digit
        is_whole = len(digits) == _HEX_DIGITS[letter] and int(digits, 16) <= sys.maxunicode
        return chr(int(digits, 16)) if is_whole else f"\\{letter}{digits}"


def literal_as_json(text: str) -> str | None:
    """For a whole list or dictionary."""
    scanner, pieces, text = Scanner(), list[str](), text.strip()
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        return None
    scanner.add(text[1:], ended=True)
    next(Literals(scanner).read(text[0], pieces.append), None)
    return "".join(pieces)


def _escaped(text: str) -> str:
    """Half a character can be sent only as an escape."""
    return json.dumps(text, ensure_ascii=len(text) == 1 and "\ud800" <= text <= "\udfff")[1:-1]
