"""The engine's options. Each field is both a flag of `baton serve` and a keyword of `baton.LLM`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from baton.backends.encoding import DType
from baton.backends.shards.division import MOST_RANKS
from baton.backends.state import PageType
from baton.core.errors import StartupError
from baton.protocol.control import Role
from baton.protocol.editions import MAX_ADAPTERS
from baton.transport.dialling import Transport

_DTYPES: dict[str, DType | None] = {
    "auto": None,
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
# vLLM's names for 8 bits get the 8 bits that Baton has.
_PAGE_TYPES: dict[str, PageType | None] = {
    "auto": None,
    "float32": "float32",
    "float16": "float16",
    "int16": "int16",
    **dict.fromkeys(("int8", "fp8", "fp8_e4m3", "fp8_e5m2"), "int8"),
}


def _option(default: Any, kind: Any, text: str, *, least: float = 1, most: float = 2**31, shared: str = "") -> Any:
    """`kind` is a type or a tuple of choices. `shared` says why the option cannot be set for one role alone."""
    return dataclasses.field(
        default=default, metadata={"kind": kind, "help": text, "least": least, "most": most, "shared": shared}
    )


class StepLimits(NamedTuple):
    """The options whose defaults depend on the device."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_local_prefill: int


# A step is long enough to be bound by arithmetic, and still short. A local prefill costs a decode step little more.
_CPU_LIMITS, _GPU_LIMITS = StepLimits(64, 128, 32), StepLimits(256, 2048, 128)
# With experts, each multiplies only the rows that chose it, so a step on a CPU is made long enough for this many.
_ROWS_PER_EXPERT, _MOST_CPU_STEP_TOKENS = 128, 2048
DEFAULT_CACHE_DIR_GB = 10
MOST_WORKERS = 256
_PAIRING = "workers that differ in it refuse to pair"
_SERVER = "it applies to the whole server"
_SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-i": "--input-file",
    "-o": "--output-file",
}
# No worker has a use for these.
FRONT_OPTIONS = (
    *("chat_template", "generation_config", "override_generation_config", "seed"),
    *("max_waiting", "auto_roles", "target_ttft_ms"),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    prefill: int = _option(0, int, "prefill workers", least=0, most=MOST_WORKERS, shared=_SERVER)
    decode: int = _option(
        0, int, "decode workers; with none of either, one does both", least=0, most=MOST_WORKERS, shared=_SERVER
    )
    prefill_args: str = _option("", str, "flags for the prefill workers alone", shared=_SERVER)
    decode_args: str = _option("", str, "flags for the decode workers alone", shared=_SERVER)
    auto_roles: bool = _option(False, bool, "move workers between prefill and decode as needed", shared=_SERVER)
    target_ttft_ms: float = _option(
        2000.0, float, "the wait for a first token that prefill workers are counted for", shared=_SERVER
    )
    revision: str | None = _option(None, str, "a hub model's branch, tag or commit (default: main)", shared=_PAIRING)
    tokenizer: str | None = _option(None, str, "another model to take the tokenizer and template from", shared=_PAIRING)
    dtype: str = _option("auto", tuple(_DTYPES), "the type of the weights; auto keeps the stored one", shared=_PAIRING)
    quantization: str | None = _option(None, ("int8", "int4"), "quantise the matrices while they load", shared=_PAIRING)
    kv_cache_dtype: str = _option(
        "auto", tuple(_PAGE_TYPES), "the type of keys and values; 8 bits halve the cache and a handoff", shared=_PAIRING
    )
    same_bits: bool = _option(
        False, bool, "on Arm, give the bits that x86 gives, at a cost to 16-bit products", shared=_SERVER
    )
    device: str = _option("auto", ("auto", "cpu", "cuda"), "auto takes a GPU if there is one", shared=_PAIRING)
    backend: str | None = _option(
        None, ("native", "torch"), "(default: torch on a GPU, native on a CPU)", shared=_PAIRING
    )
    chat_template: str | None = _option(None, str, "a Jinja chat template, or a file with one", shared=_SERVER)
    generation_config: str = _option(
        "auto", ("auto", "vllm"), "vllm ignores the model's defaults for sampling", shared=_SERVER
    )
    override_generation_config: Mapping[str, Any] | None = _option(
        None, dict, "defaults for sampling, such as temperature", shared=_SERVER
    )
    seed: int | None = _option(
        None, int, "gives requests without a seed the same ones in each run", least=0, most=2**64, shared=_SERVER
    )
    enable_lora: bool = _option(False, bool, "take LoRA adapters", shared=_PAIRING)
    lora_modules: Sequence[str] | None = _option(
        None, list, "adapters to start with, each as NAME=PATH", shared=_SERVER
    )
    gpu_memory_utilization: float | None = _option(
        None, float, "the part of a GPU's free memory to take", least=0.01, most=1, shared=_SERVER
    )
    tensor_parallel_size: int = _option(
        1, int, "ranks in each worker, each a process with its own GPU", most=MOST_RANKS
    )
    threads: int | None = _option(
        None, int, "threads per worker, shared among its ranks (default: its share of the cores)", most=1024
    )
    max_model_len: int | None = _option(
        None, int, "tokens of prompt plus output (default: the model's own; with LongRoPE its short one)", least=2
    )
    max_num_seqs: int | None = _option(None, int, "sequences that a worker runs at once (default: 64; 256 on a GPU)")
    max_num_batched_tokens: int | None = _option(
        None, int, "tokens in one step (default: 128; more with experts; 2048 on a GPU)"
    )
    target_itl_ms: float = _option(250.0, float, "size prefill chunks so that streams get a token this often")
    speculative_tokens: int = _option(0, int, "drafted tokens to verify in a step", least=0, most=64)
    max_waiting: int = _option(4096, int, "requests that may queue before a 429", least=0, shared=_SERVER)
    block_size: int = _option(16, int, "tokens in a page of the cache", most=4096, shared=_PAIRING)
    kv_cache_tokens: int | None = _option(None, int, "tokens in each paged pool (default: fitted to memory)", least=2)
    state_slots: int | None = _option(None, int, "slots of recurrent state (default: fitted to memory)")
    enable_prefix_caching: bool = _option(True, bool, "reuse the state of earlier prompts")
    cache_dir: str | None = _option(None, str, "a folder that keeps that state across restarts and workers")
    cache_dir_gb: float | None = _option(
        None, float, f"the most that it holds, in 10^9 bytes (default: {DEFAULT_CACHE_DIR_GB})", least=1e-6
    )
    max_local_prefill: int | None = _option(
        None, int, "uncached tokens that a decode worker prefills by itself (default: 32; 128 on a GPU)", least=0
    )
    transport: Transport = _option("auto", ("auto", "shm", "tcp", "nixl"), "how a decode worker pulls state")
    lease_seconds: float = _option(10.0, float, "how long an export outlives its receiver's last word", least=0.5)
    cancel: str = _option("fast", ("fast", "deferred"), "deferred lets a cancelled handoff finish first, for diagnosis")

    def __post_init__(self) -> None:
        if isinstance(self.cache_dir, os.PathLike):
            object.__setattr__(self, "cache_dir", os.fspath(self.cache_dir))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                _check(field, value)
        if self.prefill and not self.decode:
            raise StartupError("--prefill needs at least one decode worker: add --decode 1")
        if self.adapter_paths and not self.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora")
        if self.cache_dir is not None and not (self.cache_dir and self.cache_dir.isprintable()):
            raise StartupError(f"--cache-dir must name a folder, not {self.cache_dir!r}")
        if self.cache_dir_gb and not self.cache_dir:
            raise StartupError("--cache-dir-gb needs --cache-dir")
        if self.cache_dir and not self.enable_prefix_caching:
            raise StartupError("--cache-dir stores the prefix cache, which --no-enable-prefix-caching turns off")

    @property
    def adapter_paths(self) -> dict[str, str]:
        paths = dict(map(_name_and_path, modules := self.lora_modules or ()))
        if len(paths) < len(modules) or len(paths) > MAX_ADAPTERS:
            raise StartupError(f"--lora-modules takes up to {MAX_ADAPTERS} adapters, each with a name of its own")
        return paths

    @property
    def weight_type(self) -> DType | None:
        return _DTYPES[self.dtype]

    @property
    def page_type(self) -> PageType | None:
        return _PAGE_TYPES[self.kv_cache_dtype]

    def limits(self, on_gpu: bool, chosen_share: float = 1.0) -> StepLimits:
        """`chosen_share` is the part of a layer's experts that a token uses."""
        step_tokens = min(round(_ROWS_PER_EXPERT / chosen_share), _MOST_CPU_STEP_TOKENS)
        on_cpu = _CPU_LIMITS._replace(max_num_batched_tokens=max(step_tokens, _CPU_LIMITS.max_num_batched_tokens))
        given = {name: value for name in StepLimits._fields if (value := getattr(self, name)) is not None}
        return (_GPU_LIMITS if on_gpu else on_cpu)._replace(**given)

    def workers(self) -> list[tuple[str, Role, Options]]:
        """Each worker's id, role and own options."""
        counts: dict[Role, int] = {"prefill": self.prefill, "decode": self.decode, "both": int(not self.decode)}
        workers = []
        for role, count in counts.items():
            if self._role_flags(role) and not count:
                raise StartupError(f"--{role}-args has no worker to apply to: add --{role} 1")
            options = self.for_role(role)
            workers += [(f"{role}-{index}", role, options) for index in range(count)]
        return workers

    def for_role(self, role: Role) -> Options:
        options = self._with_flags(self._role_flags(role), f"--{role}-args")
        if options.transport != self.transport and "nixl" in (options.transport, self.transport):
            raise StartupError(f"--{role}-args: --transport nixl cannot differ by role, because both ends need it")
        return options

    def _role_flags(self, role: Role) -> str:
        return {"prefill": self.prefill_args, "decode": self.decode_args, "both": ""}[role]

    def _with_flags(self, flags: str, source: str) -> Options:
        parser = Parser(add_help=False)
        add_options(parser)
        try:
            changes = vars(parser.parse_args(list(map(long_flag, with_dashes(shlex.split(flags))))))
            for field in dataclasses.fields(self):
                if field.metadata["shared"] and changes.get(field.name, own := getattr(self, field.name)) != own:
                    raise StartupError(f"{_flag(field)} cannot differ by role: {field.metadata['shared']}")
            return dataclasses.replace(self, **changes)
        except (StartupError, ValueError) as error:
            raise StartupError(f"{source}: {error}") from error


class Parser(argparse.ArgumentParser):
    """Fails with one line. Flags cannot be shortened, or each new flag could break a script."""

    def __init__(self, **settings: Any) -> None:
        # By each flag, or by the name of a positional argument.
        self.actions: dict[str, argparse.Action] = {}
        self.commands: dict[str, Parser] = {}
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self.actions.update(dict.fromkeys(action.option_strings or names, action))
        return action

    def error(self, message: str) -> NoReturn:
        raise StartupError(message)


def with_dashes(words: Iterable[str]) -> list[str]:
    """vLLM's users also write flags with underscores."""
    return [re.sub(r"^--\w[\w-]*(?==|$)", lambda flag: flag[0].replace("_", "-"), word) for word in words]


def long_flag(word: str) -> str:
    flag, equals, value = word.partition("=")
    return _SHORT_FLAGS.get(flag, flag) + equals + value


def add_options(parser: argparse.ArgumentParser, wanted: Callable[[str], bool] = bool) -> None:
    """A flag that is not given is left out of the result."""
    for field in filter(lambda field: wanted(field.name), dataclasses.fields(Options)):
        kind, text = field.metadata["kind"], field.metadata["help"]
        settings: dict[str, Any]
        if kind is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif isinstance(kind, tuple):
            settings = {"choices": kind}
        elif kind is list:
            settings = {"nargs": "+", "metavar": "NAME=PATH"}
        else:
            reader = {int: _count, dict: _json_object}.get(kind, kind)
            metavar = {int: "N", float: "X", str: "DIR" if field.name.endswith("_dir") else "TEXT", dict: "JSON"}[kind]
            settings = {"type": reader, "metavar": metavar}
        text += "" if field.default in (None, "") else f" (default: {field.default})"
        parser.add_argument(_flag(field), default=argparse.SUPPRESS, help=text, **settings)


def as_flags(values: dict[str, Any]) -> list[str]:
    """The words that would set these options."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        words += (
            [f"--{'' if value else 'no-'}{flag}"]
            if isinstance(value, bool)
            else [f"--{flag}", value if isinstance(value, str) else str(value).removesuffix(".0")]
        )
    return words


def _count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    try:
        unit = {"k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}.get(text[-1:])
        return round(float(text[:-1]) * unit) if unit else int(text)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"invalid int value: {text!r}") from None


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


def _name_and_path(module: object) -> tuple[str, str]:
    """vLLM also takes each as a JSON object."""
    try:
        fields = json.loads(text) if (text := str(module)).startswith("{") else None
        name, path = (fields["name"], fields["path"]) if fields else text.split("=", 1)
        if name.isprintable() and name and path.strip():
            return name, path
    except (ValueError, KeyError, AttributeError):
        pass
    raise StartupError(f"--lora-modules takes NAME=PATH, not {module!r}")


def _flag(field: dataclasses.Field[Any]) -> str:
    return "--" + field.name.replace("_", "-")


def _check(field: dataclasses.Field[Any], value: Any) -> None:
    kind, least, most = field.metadata["kind"], field.metadata["least"], field.metadata["most"]
    if isinstance(kind, tuple):
        if value not in kind:
            raise StartupError(f"{_flag(field)} must be one of {', '.join(kind)}, not {value!r}")
    elif type(value) is not kind and (kind, type(value)) not in ((float, int), (list, tuple)):
        raise StartupError(f"{_flag(field)} must be of type {kind.__name__}, not {value!r}")
    elif kind in (int, float) and not least <= value <= most:
        bound = f"at most {most}" if value > most else f"at least {least}"
        raise StartupError(f"{_flag(field)} must be {bound}, not {value}")
