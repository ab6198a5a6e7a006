"""AWQ's GEMM form: [inputs][outputs], with the codes or zero points of eight outputs in a word."""

from functools import partial

import numpy as np

from baton.backends.floats import Array
from baton.backends.weight import Weight
from baton.models.checkpoints.packing import word_count
from baton.models.checkpoints.quantization import LinearQuantization, is_head
from baton.models.checkpoints.scheme import Scheme, shared_inputs
from baton.models.checkpoints.tensors import FLOATS, Tensor, Tensors
from baton.models.config import Config

# The output that each four bits of a word belong to, from the lowest.
_OUTPUTS = 0, 2, 4, 6, 1, 3, 5, 7


class Awq(LinearQuantization):
    transposes = True
    usual_scale_type = "float16"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for field in ("version", "format", "checkpoint_format"):
            config.replacing(**{field: config.get(field, str, "gemm").lower()}).expect(**{field: "gemm"})
        if config.optional("backend", str) == "llm-awq":
            raise config.error("backend='llm-awq' packs its codes in a way that is not supported")
        config.expect(bits=4, zero_point=True)
        self._skipped = config.get("modules_to_not_convert", list[str], [])
        group_inputs = shared_inputs(config, "group_size", config.get("group_size", int, 128))
        self._scheme = Scheme("awq_w4", 4, 1, group_inputs, zeros=True)

    def holds(self, tensors: Tensors, name: str) -> bool:
        return name.endswith(".weight") and name.removesuffix("weight") + "qweight" in tensors

    def scheme(self, module: str) -> Scheme | None:
        return None if is_head(module) or any(part in module for part in self._skipped) else self._scheme

    def weight(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight:
        module, (outputs, groups) = name.removesuffix(".weight"), self._scheme.grid(shape)[-2:]
        codes = tensors[f"{module}.qweight"].expect(["I32"], (*shape[:-2], shape[-1], word_count(outputs, 4)))
        zeros = tensors[f"{module}.qzeros"].expect(["I32"], (groups, word_count(outputs, 4)))
        scales = tensors[f"{module}.scales"].expect(list(FLOATS), (groups, outputs))
        readers = partial(_unpack, codes), scales.columns, partial(_unpack, zeros)
        return self._scheme.weight(shape, FLOATS[scales.dtype].dtype, *readers)


def _unpack(tensor: Tensor, some: slice) -> Array:
    first = some.start // 8 * 8
    words = tensor.columns(slice(first // 8, word_count(some.stop, 4)))
    values = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for place, output in enumerate(_OUTPUTS):
        np.right_shift(words, 4 * place, out=values[:, output], casting="unsafe")
    values &= 15
    return values.reshape(-1, words.shape[1])[some.start - first : some.stop - first]
