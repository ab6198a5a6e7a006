import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.checkpoints import write_checkpoint

KERNELS = {
    "matmul",
    "add_splits",
    "norm",
    "rope",
    "copy_units",
    "write_tokens",
    "attend",
    "merge_splits",
    "convolution",
    "scan",
}
# What a block may have on the smaller GPUs of these generations.
SHARED_BYTES = 99 << 10


@pytest.mark.timeout(600)
def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    shape = {"hidden_size": 768, "mamba_n_heads": 24, "mamba_d_state": 128, "shared_intermediate_size": 128}
    folder = write_checkpoint(tmp_path, "granite-rope", torch.bfloat16, **shape)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parent / "support/compile_kernels.py", "80,90", folder]
    compiled = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert {(one["name"], one["sm"]) for one in compiled} == {(name, sm) for name in KERNELS for sm in ("80", "90")}
    for one in compiled:
        assert one["cubin_bytes"] > 0 and one["shared_bytes"] <= SHARED_BYTES, one
        assert one["tensor_cores"] == (one["name"] in ("matmul", "attend")), one
