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


def compile_kernels(architectures, names, *folders):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parent / "support/compile_kernels.py", architectures, ",".join(names)]
    return list(map(json.loads, subprocess.check_output([*command, *folders], env=environment).splitlines()))


@pytest.mark.timeout(600)
def test_the_widest_heads_fit_the_smaller_gpus(tmp_path):
    folders = [
        write_checkpoint(tmp_path / str(one), "llama", one, head_dim=256) for one in (torch.float32, torch.bfloat16)
    ]
    assert 0 < max(one["shared_bytes"] for one in compile_kernels("80", ["attend"], *folders)) <= SHARED_BYTES


@pytest.mark.timeout(600)
def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    shape = {"hidden_size": 768, "mamba_n_heads": 24, "mamba_d_state": 128, "shared_intermediate_size": 128}
    folder = write_checkpoint(tmp_path, "granite-rope", torch.bfloat16, **shape)
    compiled = compile_kernels("80,90", KERNELS, folder)
    assert {(one["name"], one["sm"]) for one in compiled} == {(name, sm) for name in KERNELS for sm in ("80", "90")}
    for one in compiled:
        assert one["cubin_bytes"] > 0 and one["shared_bytes"] <= SHARED_BYTES, one
        assert one["tensor_cores"] == (one["name"] in ("matmul", "attend")), one
