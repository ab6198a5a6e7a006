"""What a user may ask of one generation."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass

from baton.core.errors import InvalidRequestError

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_TOKENS = 1024
MAX_STOP_CHARACTERS = 1024
MAX_TEMPERATURE = 100


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """`temperature`, `top_p` and `top_k` default to the model's generation config, and else to plain sampling."""

    # None runs to the end of the context.
    max_tokens: int | None = 16
    temperature: float | None = None
    top_p: float | None = None
    # 0 or -1 keeps all tokens.
    top_k: int | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # How many alternatives to report with each token's logprob. None reports no logprobs.
    logprobs: int | None = None
    # Puts the prompt before the output, and with `logprobs`, scores it.
    echo: bool = False

    def __post_init__(self) -> None:
        check_number("max_tokens", self.max_tokens, int, 0, 2**31)
        check_number("temperature", self.temperature, float, 0, MAX_TEMPERATURE)
        check_number("top_p", self.top_p, float, 0, 1)
        check_number("top_k", self.top_k, int, -1, 2**31 - 1)
        check_number("seed", self.seed, int, -(2**63), 2**64 - 1)
        check_number("logprobs", self.logprobs, int, 0, MAX_TOP_LOGPROBS)
        for name, values, most in (
            ("stop", self.stop, MAX_STOPS),
            ("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKENS),
        ):
            if isinstance(values, Sized) and not isinstance(values, str) and len(values) > most:
                raise InvalidRequestError(f"{name} has {len(values)} entries; the limit is {most}", name)
        if not all(isinstance(stop, str) and len(stop) <= MAX_STOP_CHARACTERS for stop in self.stops):
            raise InvalidRequestError(f"each stop must be a string of at most {MAX_STOP_CHARACTERS} characters", "stop")

    @property
    def stops(self) -> list[str]:
        """Without the empty string, which would end every reply before it began."""
        stops = [self.stop] if isinstance(self.stop, str) or not isinstance(self.stop, Sequence) else self.stop
        return [stop for stop in stops if stop not in ("", None)]


def check_number(name: str, value: object, kind: type[float], low: int, high: int) -> None:
    """None passes."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or (kind is int and not isinstance(value, int)):
        raise InvalidRequestError(f"{name} must be {'an integer' if kind is int else 'a number'}", name)
    if not low <= value <= high:
        raise InvalidRequestError(f"{name} must be from {low} to {high}, not {value}", name)
