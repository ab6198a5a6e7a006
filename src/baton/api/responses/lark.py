"""Rewrites a free-form tool's Lark grammar as a regex, which can be enforced inside any format's string argument."""

import json
import re

_MAX_GRAMMAR_CHARACTERS = 1 << 14
# Over all rules. A rule is written out at each use, so a short grammar may stand for an endless regex.
_MAX_WRITTEN_CHARACTERS = 1 << 16
_WORD = re.compile(
    r"""[ \t\r]++ | (?://|\#)[^\n]*+ | (
        "(?:\\.|[^"\\\n])*+"i? | /(?:\\.|[^/\\\n])++/[imsu]*+ | %?[\w.]++ | -> | \{[\d ,]++\} | .|\n
    )""",
    re.VERBOSE,
)
_COUNT = re.compile(r"[?*+]|\{\d+(,\d*)?\}")
# Look-around, word borders and back-references.
_BEYOND_LLGUIDANCE = re.compile(r"\(.+|\\[bB1-9]")
_INT, _DECIMAL = "[0-9]+", r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INT}[eE][+-]?{_INT}|{_DECIMAL}(?:[eE][+-]?{_INT})?)"
_COMMON = {
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "CR": r"\r",
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "FLOAT": _FLOAT,
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": _INT,
    "LCASE_LETTER": "[a-z]",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "SIGNED_INT": f"[+-]?{_INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}


def as_regex(grammar: str) -> str | None:
    """None for a grammar that is recursive or too large, or has more of Lark than rules, `%ignore` and `common`."""
    if len(grammar) > _MAX_GRAMMAR_CHARACTERS:
        return None
    try:
        return _Grammar(grammar).regex()
    except (ValueError, LookupError, RecursionError):
        return None


class _Grammar:
    def __init__(self, text: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        self._ignored: list[list[str]] = []
        self._regexes: dict[str, str] = {}
        self._gap, self._written = "", 0
        for first, *rest in _statements(text):
            if first == "%ignore":
                self._ignored.append(rest)
            elif first == "%import" and rest[0].partition(".")[0] == "common":
                self._import(rest)
            elif (words := rest if first in "?!" else [first, *rest])[1] == ":":
                self._bodies[words[0]] = words[2:]
            else:
                raise ValueError

    def regex(self) -> str:
        if self._ignored:
            self._gap = f"(?:{'|'.join(self._whole(words, '') for words in self._ignored)})*"
        return self._gap + self._named("start")

    def _import(self, words: list[str]) -> None:
        if words[0] == "common":
            self._regexes |= {name: _COMMON[name] for name in words[1:] if name not in "(,)"}
        else:
            self._regexes[words[-1].removeprefix("common.")] = _COMMON[words[0].removeprefix("common.")]

    def _named(self, name: str) -> str:
        if name not in self._regexes:
            # Taken out, so that a rule that leads back to itself is not found.
            self._regexes[name] = self._whole(self._bodies.pop(name), "" if name.isupper() else self._gap)
        return f"(?:{self._regexes[name]})"

    def _whole(self, words: list[str], gap: str) -> str:
        left = ["end of rule", *reversed(words)]
        regex = self._choices(left, gap)
        if len(left) > 1:
            raise ValueError
        return regex

    def _choices(self, left: list[str], gap: str) -> str:
        """Takes words from the end of `left`. `gap` is what may follow each terminal."""
        pieces = []
        while left[-1] not in ("end of rule", ")", "]"):
            if (word := left.pop()) == "->":
                left.pop()
            elif word == "|":
                pieces.append(word)
            else:
                atom = self._atom(word, left, gap)
                pieces.append(
                    atom + left.pop().replace(" ", "") if _COUNT.fullmatch(left[-1].replace(" ", "")) else atom
                )
                self._written += len(atom)
                if self._written > _MAX_WRITTEN_CHARACTERS:
                    raise ValueError
        return "".join(pieces)

    def _atom(self, word: str, left: list[str], gap: str) -> str:
        if word in "([":
            inner = self._choices(left, gap)
            if word + left.pop() not in ("()", "[]"):
                raise ValueError
            return f"(?:{inner})" if word == "(" else f"(?:{inner}|)"
        if word[0] == '"':
            text = json.loads(word.removesuffix("i"))
            terminal = f"(?{'i' * word.endswith('i')}:{''.join(map(_escaped, text))})"
        elif word[0] == "/" and word != "/":
            pattern, _, flags = word[1:].rpartition("/")
            if any(map(_BEYOND_LLGUIDANCE.fullmatch, re.findall(r"\\.|\(\?<?[=!]", pattern))):
                raise ValueError
            terminal = f"(?{flags.replace('u', '')}:{pattern})"
        elif word.isupper():
            terminal = self._named(word)
        else:
            return self._named(word)
        return f"(?:{terminal}{gap})" if gap else terminal


def _statements(text: str) -> list[list[str]]:
    """One for each line, but a line that begins with a bar goes on with the one before."""
    statements: list[list[str]] = []
    at_line_start = True
    for word in filter(None, _WORD.findall(text)):
        if word != "\n":
            if at_line_start and word != "|":
                statements.append([])
            statements[-1].append(word)
        at_line_start = word == "\n"
    return statements


def _escaped(character: str) -> str:
    if character in r"\.+*?()|[]{}^$":
        return f"\\{character}"
    return f"\\x{ord(character):02x}" if character < " " else character
