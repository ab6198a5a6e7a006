"""Collects the rules of one grammar, in llguidance's Lark dialect.

Its lexer takes the longest match and never goes back. So rivals must be cut into words at the same places, and text
that ends at a marker must be one word with that marker, unless the marker is a token.
"""

import itertools
import json
import re
from collections.abc import Iterable, Mapping

# What a tokenizer may have as one token.
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, marker_tokens: Mapping[str, int | None]) -> None:
        self._tokens = marker_tokens
        self._lines = [r"TEXT: /(.|\n)*/"]
        self._names: dict[tuple[str, str, str], str] = {}
        self._numbers = itertools.count()

    def grammar(self, start: str) -> str:
        # Forced text would be tokenised, which fails wherever it spells an added token.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def rule(self, body: str, attributes: str = "") -> str:
        return self._named("r", attributes, body)

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def new_name(self) -> str:
        """For a rule that is defined later, because it may refer to itself."""
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(bodies))

    def text(self, text: str) -> str:
        """Each marker in it is a word of its own, and a token if the tokenizer has one."""
        return " ".join(self._word(piece) for piece in MARKER.split(text) if piece)

    def text_through(self, marker: str) -> str:
        """Any text, up to and with the first such marker."""
        return self.rule(f"TEXT {self.text(marker)}", "" if self.has_token(marker) else "[lazy]")

    def text_without(self, *markers: str) -> str:
        return self.terminal(" & ".join(["TEXT", *(f"~(TEXT {literal(marker)} TEXT)" for marker in markers)]))

    def enclosed(self, opener: str, terminal: str, closer: str) -> str:
        if self.has_token(opener + closer):
            lead, *rest = MARKER.split(closer, 1)
            middle = self.terminal(f"({terminal}) {literal(lead) if lead else ''}")
            return f"{self.text(opener)} {middle} {self.text(''.join(rest))}"
        before, after = (literal(text) if text else "" for text in (opener, closer))
        return self.terminal(f"{before} ({terminal}) {after}")

    def has_token(self, text: str) -> bool:
        return any(self._tokens.get(marker) is not None for marker in MARKER.findall(text))

    def _word(self, text: str) -> str:
        return literal(text) if (token := self._tokens.get(text)) is None else f"<[{token}]>"

    def _named(self, kind: str, attributes: str, body: str) -> str:
        if (key := (kind, attributes, body)) not in self._names:
            self._names[key] = f"{kind}{next(self._numbers)}"
            self.define(self._names[key] + attributes, body)
        return self._names[key]


def literal(text: str) -> str:
    # Lark takes every other control character as JSON escapes it.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
