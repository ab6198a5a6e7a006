"""A GGUF file's tensors under transformers' names, with the changes of llama.cpp's converter undone."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from baton.backends.floats import Array
from baton.backends.weight import Weight
from baton.core.errors import StartupError
from baton.models.checkpoints.checkpoint import Checkpoint
from baton.models.checkpoints.gguf.architectures import read_architecture
from baton.models.checkpoints.gguf.header import Header, Tensor
from baton.models.checkpoints.gguf.names import FUSED, Name, translate
from baton.models.checkpoints.gguf.ropes import DIVISOR_TENSORS

# Towers for images and sound.
_OTHER_TOWERS = "v.", "a.", "mm."
_DELTA_NET_BY_HEAD = re.compile(r"linear_attn\.(in_proj_(qkv|z)|conv1d)")
_DELTA_NET_ONE_EACH = re.compile(r"linear_attn\.(in_proj_[ab]|A_log|dt_bias)")


class _Place(NamedTuple):
    tensor: Tensor
    # Which of the tensor's parts it is, and of how many.
    part: int = 0
    parts: int = 1


class Gguf(Checkpoint):
    def __init__(self, header: Header) -> None:
        self._architecture, config = read_architecture(header)
        super().__init__(config)
        self._header = header
        # By tensor and part: how many rows were asked for.
        self._asked: defaultdict[str, dict[int, int]] = defaultdict(dict)

    def __contains__(self, name: str) -> bool:
        return self._find(translate(name)) is not None

    def weight(self, name: str, *shape: int) -> Weight:
        if ".shared_mlp.input_linear." in name:
            halves = name.replace("input_linear", "gate_proj"), name.replace("input_linear", "up_proj")
            return Weight.stack([self.weight(half, shape[0] // 2, *shape[1:]) for half in halves])
        stored = translate(name)
        if (place := self._find(stored)) is None:
            raise self._header.error(f"it has no tensor {stored.prefix}{(stored.stems or [name])[-1]}{stored.suffix}")
        rows = self._rows(place, shape, stored.expert)
        if (order := self._row_order(name, shape[0])) is not None:
            rows = np.asarray(rows)[order]
        if len(shape) != 2:
            return _small(place.tensor, rows, shape, self._undoing(name, place.tensor))
        matrix = _matrix(place.tensor, rows)
        if not (name.endswith("linear_attn.out_proj.weight") and self._tiles_heads()):
            return matrix
        columns = self._tiled(shape[1], self.config.size("linear_value_head_dim"))
        # A block of quantized columns may span several heads, so it is the inputs that change places.
        if matrix.encoding.groups:
            return replace(matrix, input_order=Weight.constant(columns.argsort().astype(np.float32)))
        return matrix.rearranged_within(lambda some: some[:, columns])

    def refuse_unread(self) -> None:
        """Once the graph is built. Without such a tensor, it would be another model than the file's."""
        layers = self.config.layer_count()
        first_borrower = layers - self.config.count("num_kv_shared_layers", 0)
        for name, tensor in self._header.tensors.items():
            if name in DIVISOR_TENSORS or name.startswith(_OTHER_TOWERS):
                continue
            if match := re.match(r"blk\.([0-9]+)\.(attn_(k|v|k_norm|qkv)\.)?", name):
                predicts = layers <= int(match[1]) < self._stored_layers()
                if predicts or (match[2] and first_borrower <= int(match[1]) < layers):
                    continue
            if not (asked := self._asked[name]):
                raise self._header.error(f"it has {name}, for which Baton has no use in this architecture")
            if len(asked) > 1 and sum(asked.values()) != tensor.shape[name.count("_exps")]:
                raise _misshapen(tensor, f"{sum(asked.values())} rows")

    def _stored_layers(self) -> int:
        metadata = self._header.metadata
        return int(metadata[f"{metadata['general.architecture']}.block_count"])

    def _find(self, name: Name) -> _Place | None:
        for stem in name.stems:
            if tensor := self._header.tensors.get(name.prefix + stem + name.suffix):
                return _Place(tensor)
            for fused, parts in FUSED.items():
                if stem in parts and (tensor := self._header.tensors.get(name.prefix + fused + name.suffix)):
                    return _Place(tensor, parts.index(stem), len(parts))
        return None

    def _rows(self, place: _Place, shape: tuple[int, ...], expert: int | None) -> range | Array:
        """Where the weight's first axis lies in the tensor, which must have the shape for it."""
        tensor, count = place.tensor, shape[0]
        outer = () if expert is None else (self.config.size("num_experts"),)
        held = tensor.shape[: len(outer) + 1][-1] if place.parts > 1 else count
        first = held - count * (place.parts - place.part) if place.part else 0
        wanted = (*outer, held, *shape[1:])
        # Axes of length one are dropped or added, and Mamba's norm has a row for each group.
        flat = len(wanted) == 1 and math.prod(tensor.shape) == held
        same = [size for size in wanted if size > 1] == [size for size in tensor.shape if size > 1]
        if not (flat or same) or (len(shape) == 2 and shape[1] != tensor.shape[-1]):
            raise _misshapen(tensor, str(list(wanted)))
        if place.parts > 1 and not (count < held and first >= 0):
            raise _misshapen(tensor, f"a part of {count} rows")
        self._asked[tensor.name][place.part] = count
        if ".ssm_ba." in tensor.name:
            if held != 2 * count:
                raise _misshapen(tensor, f"{2 * count} rows")
            return np.arange(held).reshape(self.config.size("linear_num_key_heads"), 2, -1)[:, place.part].ravel()
        first += (expert or 0) * held
        return range(first, first + count)

    def _row_order(self, name: str, count: int) -> Array | None:
        """For each of transformers' rows, the stored one."""
        if self._architecture.paired_rows and re.search(r"self_attn\.[qk]_proj", name):
            if (head_dim := self.config.size("head_dim")) % 2:
                raise self._header.error(f"a head has {head_dim} columns, which cannot rotate in pairs")
            return np.arange(count).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
        if self._tiles_heads() and _DELTA_NET_BY_HEAD.search(name):
            return self._tiled(count, self.config.size("linear_value_head_dim"))
        return self._tiled(count, 1) if self._tiles_heads() and _DELTA_NET_ONE_EACH.search(name) else None

    def _tiles_heads(self) -> bool:
        fields = self.config.fields
        return self._architecture.tiled_heads and fields["linear_num_key_heads"] != fields["linear_num_value_heads"]

    def _tiled(self, count: int, head_dim: int) -> Array:
        """The value heads come last, after any keys."""
        order, values = np.arange(count), self.config.size("linear_num_value_heads") * head_dim
        heads = order[-values:].reshape(-1, self.config.size("linear_num_key_heads"), head_dim)
        return np.concatenate([order[:-values], heads.swapaxes(0, 1).ravel()])

    def _undoing(self, name: str, tensor: Tensor) -> Callable[[Array], Array]:
        def logarithm(rates: Array) -> Array:
            if not (rates <= 0).all():
                raise StartupError(f"{tensor.source}: {tensor.name} must hold negative numbers")
            # In fp64, since numpy's fp32 logarithm differs between processors.
            return np.log(np.maximum(-rates, np.finfo(np.float32).tiny), dtype=np.float64).astype(np.float32)

        if name.endswith(".A_log"):
            return logarithm
        if self._architecture.shifted_norms and name.endswith("norm.weight") and ".linear_attn." not in name:
            return lambda values: values - 1
        return np.asarray


def _misshapen(tensor: Tensor, implied: str) -> StartupError:
    problem = f"{tensor.name} has shape {list(tensor.shape)}, but the metadata implies {implied}"
    return StartupError(f"{tensor.source}: {problem}")


def _matrix(tensor: Tensor, rows: range | Array) -> Weight:
    def source(some: slice) -> Array:
        if isinstance(picked := rows[some], range):
            return tensor.type.rows(tensor.read(picked.start, len(picked)))
        first = int(picked.min())
        return tensor.type.rows(tensor.read(first, int(picked.max()) + 1 - first)[picked - first])

    return Weight((len(rows), tensor.shape[-1]), tensor.type.encoding, source)


def _small(tensor: Tensor, rows: range | Array, shape: tuple[int, ...], undo: Callable[[Array], Array]) -> Weight:
    """A vector or a convolution's kernel."""
    whole = _matrix(tensor, range(math.prod(tensor.shape[:-1])))
    return whole.map(lambda values: undo(values.reshape(-1, *shape[1:])[rows]), shape)
