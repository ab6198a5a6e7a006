"""From a model's name to its graph. No weight is read until a backend asks for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from baton.backends.builder import GraphBuilder
from baton.backends.encoding import DType
from baton.backends.graph import Graph
from baton.backends.weight import Weight
from baton.models.blocks.base import ModelBlocks
from baton.models.checkpoints.checkpoint import Checkpoint, Outline
from baton.models.checkpoints.safetensors import Safetensors
from baton.models.checkpoints.safetensors_files import read_config
from baton.models.config import Config, read_json
from baton.models.families.known import family_of
from baton.models.hub import find_model


@dataclass(frozen=True)
class Model:
    folder: Path
    graph: Graph
    # The values of `graph.weights`, in the same order.
    weights: list[Weight]
    # None if the model has no length of its own.
    max_length: int | None
    eos_token_ids: frozenset[int]
    # The fields of `SamplingParams` that the model's authors chose.
    sampling_defaults: dict[str, Any]


def load_model(
    name: str,
    dtype: DType | None = None,
    quantization: str | None = None,
    *,
    weights: bool = True,
    revision: str | None = None,
    served_tokens: int | None = None,
    before_download: Callable[[Model], object] = bool,
) -> Model:
    """Without `weights`, none are downloaded or looked for. `served_tokens` is the context that was asked for.

    If weights have to be downloaded, `before_download` gets the model as its config tells it, and may raise.
    """

    def check_weights(folder: Path, file_bytes: int) -> None:
        outline = partial(_build, folder, Outline, quantization=quantization, served_tokens=served_tokens)
        model = outline(dtype)
        # Some configs still say float32 though the weights were saved in 16 bits.
        if not dtype and file_bytes < 3 * sum(math.prod(weight.shape) for weight in model.weights):
            model = outline("bfloat16")
        before_download(model)

    folder = find_model(
        name, lambda folder: family_of(read_config(folder)), check_weights, weights=weights, revision=revision
    )
    return _build(folder, partial(Safetensors, folder) if weights else Outline, dtype, quantization, served_tokens)


def _build(
    folder: Path,
    open_checkpoint: Callable[[Config], Checkpoint],
    dtype: DType | None,
    quantization: str | None,
    served_tokens: int | None,
) -> Model:
    config = read_config(folder)
    family, builder = family_of(config), GraphBuilder(dtype, quantization)
    blocks = ModelBlocks(open_checkpoint(config), builder, served_tokens)
    graph = builder.finish(family(blocks))
    path = folder / "generation_config.json"
    generation = Config(read_json(path) if path.exists() else {}, str(path))
    eos_token_ids = _eos_token_ids(config) | _eos_token_ids(blocks.config) | _eos_token_ids(generation)
    return Model(folder, graph, builder.weights, blocks.max_length, eos_token_ids, _sampling_defaults(generation))


def _eos_token_ids(config: Config) -> frozenset[int]:
    if isinstance(config.fields.get("eos_token_id"), list):
        return frozenset(config.get("eos_token_id", list[int]))
    token = config.optional("eos_token_id", int)
    return frozenset() if token is None else frozenset([token])


def _sampling_defaults(generation: Config) -> dict[str, Any]:
    chosen = {
        "temperature": generation.optional("temperature", float),
        "top_p": generation.optional("top_p", float),
        "top_k": generation.optional("top_k", int),
        "min_p": generation.optional("min_p", float),
        "repetition_penalty": generation.optional("repetition_penalty", float),
        "max_tokens": generation.optional("max_new_tokens", int) or None,
    }
    return {name: value for name, value in chosen.items() if value is not None}
