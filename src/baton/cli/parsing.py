"""From a command's words to its arguments, with the spellings that vLLM's users bring."""

import argparse
import json
from pathlib import Path
from typing import Any

from baton.cli.flags import DEFAULT_URL, server_url
from baton.core.errors import StartupError
from baton.deploy.options import Parser, long_flag, with_dashes
from baton.deploy.vllm_options import NEEDLESS, unknown_option, without_needless

_FLAGS_THAT_TAKE_FLAGS = ("--prefill-args", "--decode-args")


def add_config(parser: argparse.ArgumentParser) -> None:
    """A command that has this flag also takes vLLM's."""
    parser.add_argument("--config", metavar="FILE", help="flags in YAML, without dashes; the command line wins")


def parse_command(command: Parser, words: list[str]) -> dict[str, Any]:
    words = _join_flag_values(with_dashes(words))
    if command.actions.keys() & {"--config", "--tensor-parallel-size"}:
        words = list(map(long_flag, words))
    if "--config" in command.actions:
        words = _without_vllm_flags(command, _with_config(command, words))
    parsed, rest = command.parse_known_args(words)
    arguments = {name: value for name, value in vars(parsed).items() if name != "config"}
    # Before Python 3.12, argparse gives up on an optional URL as soon as a flag follows another positional.
    if arguments.get("url") == DEFAULT_URL and len(rest) == 1 and not rest[0].startswith("-"):
        return arguments | {"url": server_url(rest[0])}
    if flag := next((word for word in rest if word.startswith("--")), None):
        known = [_name(one) for one in command.actions if one.startswith("--")]
        raise unknown_option(_name(flag), known, _flag)
    if rest:
        raise StartupError(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _name(word: str) -> str:
    return word.removeprefix("--").partition("=")[0].replace("-", "_")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _join_flag_values(words: list[str]) -> list[str]:
    """argparse would take the value in `--decode-args --no-enable-prefix-caching` for a flag of its own."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in _FLAGS_THAT_TAKE_FLAGS:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _without_vllm_flags(command: Parser, words: list[str]) -> list[str]:
    parser = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    for name, needless in NEEDLESS.items():
        parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction if needless.is_switch else "store")
    for flag in {"--model", "--quantization"}.intersection(["--model", *command.actions]):
        parser.add_argument(flag)
    given, rest = parser.parse_known_args(words)
    kept = without_needless(vars(given), _flag)
    if "model" in kept:
        # A MODEL that is given as well counts before it.
        command.actions["model"].required, command.actions["model"].default = False, kept.pop("model")
    return [*(f"{_flag(name)}={value}" for name, value in kept.items()), *rest]


def _with_config(command: Parser, words: list[str]) -> list[str]:
    add_config(parser := Parser(add_help=False))
    if (path := parser.parse_known_args(words)[0].config) is None:
        return words
    given = {_name(word).removeprefix("no_") for word in words if word.startswith("--")}
    given |= {command.actions[flag].dest for flag in command.actions.keys() & {word.split("=")[0] for word in words}}
    fields = {_name(str(key)): value for key, value in _read_yaml(Path(path)).items()}
    stated = (
        _as_words(command, name, value) for name, value in fields.items() if name.removeprefix("no_") not in given
    )
    # After the others, or a flag with a list of values would take MODEL for one more.
    return words + [word for some in stated for word in some]


def _read_yaml(path: Path) -> dict[Any, Any]:
    import yaml

    try:
        fields = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(fields, dict | None):
        raise StartupError(f"{path} must have a line for each flag, such as `port: 8000`")
    return fields or {}


def _as_words(command: Parser, name: str, value: Any) -> list[str]:
    flag, opposite = _flag(name), _flag(f"no_{name}")
    if value is None or value is False:
        return [opposite] if value is False and opposite in command.actions else []
    if value is True:
        return [flag]
    if isinstance(value, list) and flag in command.actions and command.actions[flag].nargs:
        return [flag, *map(_as_text, value)]
    is_repeated = isinstance(value, list) and isinstance(command.actions.get(flag), argparse._AppendAction)
    return [f"{flag}={_as_text(one)}" for one in (value if is_repeated else [value])]


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
