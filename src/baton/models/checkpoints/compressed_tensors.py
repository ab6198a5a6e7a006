"""compressed-tensors, which llm-compressor writes: FP8, signed bytes, or integers packed along the inputs."""

import numpy as np

from baton.backends.floats import Array
from baton.backends.weight import Weight
from baton.models.checkpoints.packing import Reader, unpack, unpack_outputs, word_count
from baton.models.checkpoints.quantization import LinearQuantization
from baton.models.checkpoints.scheme import WHOLE, Scheme, block_sides, shared_inputs
from baton.models.checkpoints.tensors import FLOATS, Tensor, Tensors
from baton.models.config import Config

# In "dense", the weights are stored unquantized, whatever else the config says.
_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"


class CompressedTensors(LinearQuantization):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.section("sparsity_config").expect(format="dense")
        if config.fields.get("transform_config"):
            raise config.error("transform_config rotates the weights, which is not supported")
        config.refuse("moe_sparsity_config")
        _format(config, "dense")
        groups, ignored = config.section("config_groups"), config.get("ignore", set[str], set())
        self._ignored = {_unwrapped(name) for name in ignored}
        self._ignored_patterns = sorted(name.removeprefix("re:") for name in ignored if name.startswith("re:"))
        self._targets = {
            _unwrapped(target): scheme
            for group in map(groups.section, groups.fields)
            if group.fields.get("weights") and _format(group, _format(config, "dense")) != "dense"
            for scheme in [_scheme(group.section("weights"))]
            for target in group.get("targets", list[str])
        }
        self._patterns = {name[3:]: scheme for name, scheme in self._targets.items() if name.startswith("re:")}
        self._schemes = set(self._targets.values())

    def holds(self, tensors: Tensors, name: str) -> bool:
        return f"{name}_packed" in tensors or (name in tensors and tensors[name].dtype not in FLOATS)

    def scheme(self, module: str) -> Scheme | None:
        ignored = _unwrapped(module) in self._ignored or any(
            self.matches(one, module) for one in self._ignored_patterns
        )
        return None if ignored else self._targeted(module)

    def weight(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Weight:
        stored = tensors[f"{name}_packed" if f"{name}_packed" in tensors else name]
        scheme = next(iter(self._schemes)) if len(self._schemes) == 1 else self._targeted(name.removesuffix(".weight"))
        if scheme is None:
            raise stored.error("is quantized, but is not among the targets of quantization_config")
        codes = _codes(stored, scheme, shape)
        if f"{name}_shape" in tensors:
            stated = tensors[f"{name}_shape"].expect(["I32", "I64"], (len(shape),))
            if tuple(stated.rows()) != shape:
                raise stated.error(f"says {stated.rows().tolist()}, but config.json implies {list(shape)}")
        scale_type, scales = scheme.scales(tensors[f"{name}_scale"], shape)
        zeros = _zeros(tensors[f"{name}_zero_point"], scheme, shape) if scheme.zeros else None
        order = self.input_order(tensors, f"{name}_g_idx", scheme, shape[-1])
        return scheme.weight(shape, scale_type, codes, scales, zeros, order)

    def _targeted(self, module: str) -> Scheme | None:
        """A name goes before a pattern, and a pattern before a class."""
        matching = (scheme for pattern, scheme in self._patterns.items() if self.matches(pattern, module))
        kind = "Embedding" if ".embed" in module else "Linear"
        return self._targets.get(_unwrapped(module)) or next(matching, self._targets.get(kind))


def _unwrapped(module: str) -> str:
    """A wrapper's config and its tensors may differ in the order of these prefixes."""
    for prefix in ("model.", "language_model.", "model."):
        module = module.removeprefix(prefix)
    return module


def _format(config: Config, default: str) -> str:
    if (name := config.get("format", str, default)) not in _FORMATS:
        raise config.error(f"format={name!r} is not supported; supported are {', '.join(_FORMATS)}")
    return name


def _scheme(weights: Config) -> Scheme:
    weights.refuse("dynamic")
    kind, bits = weights.get("type", str, "int"), weights.get("num_bits", int, 8)
    if not (2 <= bits <= 8 if kind == "int" else (kind, bits) == ("float", 8)):
        raise weights.error(f"{kind} weights of {bits} bits are not supported, only int of 2 to 8 and float of 8")
    size = weights.get("group_size", int, 0)
    match weights.get("strategy", str, "group" if size else "tensor"):
        case "tensor":
            sides = WHOLE, WHOLE
        case "channel":
            sides = 1, WHOLE
        case "group":
            sides = 1, shared_inputs(weights, "group_size", size)
        case "block":
            sides = block_sides(weights, "block_structure")
        case other:
            raise weights.error(f"strategy={other!r} is not supported; supported are tensor, channel, group, block")
    if kind == "float":
        weights.expect(symmetric=True)
    # The other orders decide only how the weights are rounded.
    ordered = size > 0 and weights.fields.get("actorder") in (True, "group", "dynamic")
    name, zeros = "fp8" if kind == "float" else f"w{bits}", not weights.get("symmetric", bool, True)
    return Scheme(name, bits, *sides, e4m3=kind == "float", zeros=zeros, ordered=ordered)


def _codes(tensor: Tensor, scheme: Scheme, shape: tuple[int, ...]) -> Reader:
    if scheme.e4m3:
        return tensor.expect(["F8_E4M3"], shape).rows
    if not tensor.name.endswith("_packed"):
        return _from_signed(tensor.expect(["I8"], shape).rows, tensor, scheme.bits)
    tensor.expect(["I32"], (*shape[:-1], word_count(shape[-1], scheme.bits)))
    return lambda some: unpack(tensor.rows(some), scheme.bits, shape[-1])


def _zeros(tensor: Tensor, scheme: Scheme, shape: tuple[int, ...]) -> Reader:
    if tensor.dtype != "I32" or scheme.shared_outputs > 1:
        return _from_signed(scheme.by_output(tensor, ["I8"], shape), tensor, scheme.bits)
    *count, outputs, groups = scheme.grid(shape)
    tensor.expect(["I32"], (*count, word_count(outputs, scheme.bits), groups))
    if count:
        return lambda some: unpack(tensor.rows(some).swapaxes(1, 2), scheme.bits, outputs).swapaxes(1, 2)
    return lambda some: unpack_outputs(tensor.rows, scheme.bits, some)


def _from_signed(signed: Reader, tensor: Tensor, bits: int) -> Reader:
    """Packed codes count from the lowest value already."""

    def read(some: slice) -> Array:
        codes = signed(some) + np.uint8(1 << bits - 1)
        if bits < 8 and codes.max() >> bits:
            raise tensor.error(f"has values that do not fit the {bits} bits that config.json gives it")
        return codes

    return read
