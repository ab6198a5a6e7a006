"""Where each layer's state lies in a page or slot. Every backend takes its offsets and sizes from here."""

from typing import Literal

from msgspec import Struct

from baton.backends.encoding import FLOAT16, FLOAT32, Encoding
from baton.core.state import Kind

# Goes up whenever a backend changes the order of a layer's values in a slot.
_SLOT_LAYOUT = "version 2"
STATE_ENCODINGS: dict[Kind, Encoding] = {"full": FLOAT16, "window": FLOAT16, "state": FLOAT32}
# Of keys and values. The integers have a scale for each token and head.
PageType = Literal["float32", "float16", "int16", "int8"]
# Over all layers: per token for the paged kinds, and per sequence for "state". Only a model's own kinds are listed.
StateBytes = dict[Kind, int]


class LayerState(Struct, frozen=True, array_like=True):
    """One layer's part of `StateBytes`."""

    kind: Kind
    offset_bytes: int
    size_bytes: int

    def columns(self, page_tokens: int) -> slice:
        """Its bytes in each page or slot."""
        start, end = self.offset_bytes, self.offset_bytes + self.size_bytes
        return slice(unit_bytes(self.kind, start, page_tokens), unit_bytes(self.kind, end, page_tokens))


def declare_state(so_far: StateBytes, kind: Kind, values: int) -> LayerState:
    """Adds a layer that keeps this many values for each token or sequence."""
    return declare_bytes(so_far, kind, values * STATE_ENCODINGS[kind].bits // 8)


def declare_bytes(so_far: StateBytes, kind: Kind, size_bytes: int) -> LayerState:
    layer = LayerState(kind, so_far.get(kind, 0), size_bytes)
    so_far[kind] = layer.offset_bytes + layer.size_bytes
    return layer


def unit_bytes(kind: Kind, size_bytes: int, page_tokens: int) -> int:
    return size_bytes if kind == "state" else size_bytes * page_tokens


def slot_fingerprint(state_bytes: StateBytes) -> dict[str, str]:
    return {"layout of recurrent state": _SLOT_LAYOUT} if "state" in state_bytes else {}


def page_fingerprint(page_tokens: int, page_type: PageType, backend_name: str) -> dict[str, str]:
    """Each backend orders the values within a layer's part in its own way."""
    return {"layout": f"{page_tokens} tokens a page, {backend_name}", "kv_cache_dtype": page_type}
