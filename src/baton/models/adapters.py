"""Reads a LoRA adapter as `peft` saves it."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from baton.backends.adapters import MAX_RANK, LowRank
from baton.backends.weight import Array, Weight
from baton.core.errors import StartupError
from baton.models.blocks.base import AdapterSite
from baton.models.checkpoints.safetensors_files import ADAPTER_FILE, ADAPTER_WEIGHTS_FILE
from baton.models.checkpoints.tensors import FLOATS, Tensor, open_tensors
from baton.models.config import Config, read_json

# The options that are computed here, and those that matter only to training or show in which tensors there are.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform", "fan_in_fan_out", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
}
# The others, such as PiSSA's, change the base weights as well.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.\w+)?\.weight")
# The prefix depends on which class was trained.
_ROOT = re.compile(r"^((model|language_model|transformer|backbone)\.)*")
_NOT_TEXT = re.compile(r"\b(visual|(vision|audio)_(tower|model)|embed_(vision|audio)|multi_modal_projector)\.")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._config = config = Config(read_json(folder / ADAPTER_FILE), str(folder / ADAPTER_FILE))
        _refuse_options(config)
        if not (path := folder / ADAPTER_WEIGHTS_FILE).exists():
            raise StartupError(f"{folder} has no {ADAPTER_WEIGHTS_FILE}; save the adapter again, as safetensors")
        # By the module's name without its root: its whole name, and its halves.
        self._modules: dict[str, tuple[str, dict[str, Tensor]]] = {}
        for name, tensor in open_tensors(path).items():
            if _NOT_TEXT.search(name):
                continue
            if not (match := _TENSOR_NAME.fullmatch(name)):
                raise tensor.error("is not a lora_A or lora_B of a linear layer, and Baton applies only those")
            module = match["module"]
            self._modules.setdefault(_ROOT.sub("", module), (module, {}))[1][match["half"]] = tensor
        if not self._modules:
            raise StartupError(f"{path} has no tensor for the text model")

    @property
    def size_bytes(self) -> int:
        """Without padding."""
        return 2 * sum(math.prod(one.shape) for _, halves in self._modules.values() for one in halves.values())

    def at(self, sites: Sequence[AdapterSite]) -> Iterator[LowRank | None]:
        if others := self._modules.keys() - {_ROOT.sub("", module) for site in sites for module in site.widths}:
            kinds = ", ".join(sorted({module.rpartition(".")[2] for site in sites for module in site.widths}))
            raise self._config.error(f"it adapts {min(others)}, but Baton adapts only this model's {kinds}")
        return map(self._at_site, sites)

    def _at_site(self, site: AdapterSite) -> LowRank | None:
        """Modules whose rows are mixed become one, with the sum of their ranks."""
        parts = [self._read(_ROOT.sub("", module), site.inputs, outputs) for module, outputs in site.widths.items()]
        if not (rank := sum(len(part.scales) for part in parts)):
            return None
        if rank > MAX_RANK:
            raise self._config.error(f"{' and '.join(site.widths)}: the rank is {rank}; the limit is {MAX_RANK}")
        ends = np.cumsum([len(part.scales) for part in parts])
        ups = [np.pad(p.up, ((0, 0), (end - len(p.scales), rank - end))) for p, end in zip(parts, ends, strict=True)]
        up = Weight.stack(site.arrange(list(map(Weight.constant, ups)))).read("float32")
        return LowRank(np.concatenate([p.down for p in parts]), np.concatenate([p.scales for p in parts]), up)

    def _read(self, module: str, inputs: int, outputs: int) -> LowRank:
        if module not in self._modules:
            return LowRank(*(np.zeros(shape, np.float32) for shape in ((0, inputs), 0, (outputs, 0))))
        name, halves = self._modules[module]
        if len(halves) < 2:
            raise next(iter(halves.values())).error("lacks its other half")
        rank = int(self._setting(name, "rank_pattern", self._config.size("r", 8)))
        down, up = _values(halves["A"], (rank, inputs)), _values(halves["B"], (outputs, rank))
        alpha = self._setting(name, "alpha_pattern", self._config.get("lora_alpha", float, 8.0))
        if not (rank and math.isfinite(alpha)):
            raise self._config.error(f"{name} has a rank of {rank} and an alpha of {alpha}")
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora", bool, False) else rank)
        return LowRank(down, np.full(rank, scale, np.float32), up)

    def _setting(self, module: str, field: str, default: float) -> float:
        patterns = self._config.get(field, dict[str, float], {})
        try:
            return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)
        except re.error as error:
            raise self._config.error(f"{field}: {error}") from error


def _refuse_options(config: Config) -> None:
    for name, allowed in (("peft_type", ["LORA"]), ("bias", ["none"]), ("init_lora_weights", _PLAIN_STARTS)):
        if (value := config.fields.get(name)) not in (None, *allowed):
            raise config.error(f"{name}={value!r} is not supported")
    for name, value in config.fields.items():
        if value and name not in _UNDERSTOOD:
            raise config.error(f"{name}={value!r} is not supported")


def _values(tensor: Tensor, shape: tuple[int, int]) -> Array:
    if tensor.dtype not in FLOATS or tensor.shape != shape:
        wanted = f"the model and {ADAPTER_FILE} imply floats of {list(shape)}"
        raise tensor.error(f"is {tensor.dtype} of {list(tensor.shape)}, but {wanted}")
    return Weight(shape, FLOATS[tensor.dtype], tensor.finite_rows).read("float32")
