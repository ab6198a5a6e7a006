"""Checkpoints of any size that take no room on the disk, because all their values are zero."""

import json
import math

from baton.backends.builder import GraphBuilder
from baton.models.blocks.base import ModelBlocks
from baton.models.checkpoints.checkpoint import Outline
from baton.models.checkpoints.safetensors_files import read_config
from baton.models.families.known import family_of


def write_hollow_weights(folder):
    """In bf16, with each tensor that the folder's config calls for."""
    header, size_bytes = {}, 0

    class Recording(Outline):
        def weight(self, name, *shape):
            nonlocal size_bytes
            if name not in header:
                start, size_bytes = size_bytes, size_bytes + 2 * math.prod(shape)
                header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size_bytes]}
            return super().weight(name, *shape)

    config = read_config(folder)
    family_of(config)(ModelBlocks(Recording(config), GraphBuilder(), None))
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size_bytes)
