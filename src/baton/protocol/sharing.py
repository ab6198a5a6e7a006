"""The prompts and choices of one call share fields that can be large. These cross a link once, and are held once."""

from typing import NamedTuple

from msgspec.structs import replace

from baton.core.request import Request, Restriction


class SharedFields(NamedTuple):
    stop_token_ids: frozenset[int] = frozenset()
    biased_tokens: bytes = b""
    biases: bytes = b""
    banned_tokens: tuple[int, ...] = ()
    grammar: str = ""
    restriction: Restriction | None = None

    @staticmethod
    def of(request: Request) -> "SharedFields":
        if (shaping := request.sampling.shaping) is None:
            return SharedFields(request.stop_token_ids)
        return SharedFields(request.stop_token_ids, *(getattr(shaping, name) for name in SharedFields._fields[1:]))

    def put_into(self, request: Request) -> Request:
        fields = self._asdict()
        stop_token_ids, shaping = fields.pop("stop_token_ids"), request.sampling.shaping
        sampling = replace(request.sampling, shaping=shaping and replace(shaping, **fields))
        return replace(request, stop_token_ids=stop_token_ids, sampling=sampling)
