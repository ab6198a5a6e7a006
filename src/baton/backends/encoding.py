"""The ways in which a weight's values are kept, in a checkpoint or in a backend's memory."""

from typing import Literal

from msgspec import Struct

DType = Literal["float32", "float16", "bfloat16"]


class Groups(Struct, frozen=True):
    """A weight is scale * multiplier * level(code) - offset * zero. Every quantized format that Baton loads is one.

    Along the inputs, a block shares a scale and an offset, and a group a multiplier and a zero. Either may end short. A
    missing multiplier or zero is 1, and a missing offset is the scale. With neither of those, nothing is subtracted.
    """

    # 32, 64, 128 or 256. The scale of a longer run is repeated.
    block_inputs: int
    scale_type: DType
    # A level is its code less this, unless there are sixteen `levels` from -127 to 127 or the code is an FP8 number.
    center: int = 0
    levels: tuple[int, ...] = ()
    # It has only scales.
    e4m3: bool = False
    group_inputs: Literal[16, 32] = 32
    # Signed bytes.
    multipliers: bool = False
    offsets: bool = False
    # Unsigned bytes.
    zeros: bool = False

    @property
    def bits_per_value(self) -> float:
        """Beside the codes."""
        per_block = ENCODINGS[self.scale_type].bits * (1 + self.offsets)
        return per_block / self.block_inputs + 8 * (self.multipliers + self.zeros) / self.group_inputs


class Encoding(Struct, frozen=True):
    name: str
    # For each value, without its group's scale. A code has 4, 5, 6 or 8.
    bits: int
    # The type of the values that are encoded.
    dtype: DType
    groups: Groups | None = None

    @property
    def kind(self) -> str:
        """What a backend needs kernels for."""
        return "grouped" if self.groups else self.name


FLOAT32 = Encoding("float32", 32, "float32")
FLOAT16 = Encoding("float16", 16, "float16")
BFLOAT16 = Encoding("bfloat16", 16, "bfloat16")
# Groups of 64 inputs go through a Hadamard transform and share a bf16 scale.
INT8 = Encoding("int8", 8, "float32")
# Of values that were quantized and had to be decoded. They are kept as fp32 would be, but not quantized again.
DECODED = Encoding("decoded", 32, "float32")
ENCODINGS = {encoding.name: encoding for encoding in (FLOAT32, FLOAT16, BFLOAT16, INT8)}
