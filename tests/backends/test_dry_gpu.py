"""What can be held without a GPU: how the kernels compile at real shapes, and what a step asks of the host."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from random_checkpoint import SHAPES, thinned
from random_quantized import LAYOUTS

from baton.deploy.sizing import GPU_MEMORY

pytestmark = pytest.mark.timeout(600)
# A capability, the shared memory that a program may have there, and the ranks. Most GPUs before Hopper have the least.
HOPPER, SMALL, EIGHT_HOPPERS = (90, 227 << 10, 1), (86, 99 << 10, 1), (90, 227 << 10, 8)
EVERY = "matmul", "attend", "stage_tokens", "merge_splits", "norm", "pick", "copy_units"
PRODUCTS = "matmul", "bundled_matmul"
# The second of each is a dtype, or a layout of quantized weights.
CASES = [
    ("llama-8b", "bfloat16", HOPPER, EVERY),
    ("llama-70b", "bfloat16", EIGHT_HOPPERS, ("matmul", "attend")),
    ("llama-8b", "bfloat16", SMALL, ("matmul", "attend")),
    ("gemma-4b", "bfloat16", SMALL, ("attend",)),
    ("granite-350m", "bfloat16", SMALL, ("convolution", "scan", "norm")),
    ("deepseek-v3", "bfloat16", HOPPER, ("attend", "stage_tokens", "route", "list_rows", "bundled_matmul")),
    ("gemma4-e2b", "bfloat16", HOPPER, ("attend", "elementwise")),
    ("qwen3.5-35b-a3b", "bfloat16", SMALL, ("delta_rule", "weighted_sum", "bundled_matmul")),
    ("qwen3-30b-a3b", "two levels", HOPPER, (*PRODUCTS, "embed")),
    ("llama-1b", "bfloat16", HOPPER, ("down", "up")),
]
# With any value of DRY_GPU, such as "tiles", each product is compiled in all its tiles.
# Every kernel of every real shape on both chips. It is too slow for the suite.
if os.environ.get("DRY_GPU") == "all":
    CASES += [(shape, "bfloat16", chip, ("all",)) for shape in SHAPES if "toy" not in shape for chip in (HOPPER, SMALL)]
if os.environ.get("DRY_GPU") in ("all", "ranks"):
    CASES += [(shape, "bfloat16", EIGHT_HOPPERS, ("all",)) for shape in ("llama-70b", "deepseek-v3", "qwen3.5-35b-a3b")]
if os.environ.get("DRY_GPU") == "quantized":
    NAMES = {"llama-8b": ("matmul", "embed"), "qwen3-30b-a3b": PRODUCTS, "gpt-oss-20b": PRODUCTS}
    CASES += [(shape, layout, chip, NAMES[shape]) for shape in NAMES for layout in LAYOUTS for chip in (HOPPER, SMALL)]


@pytest.fixture(scope="module")
def forker():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", Path(__file__).parents[1] / "support/dry_gpus.py"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as forker:
        yield forker


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory, forker):
    @functools.cache
    def run(shape, dtype, chip, names):
        config, folder = thinned(shape), tmp_path_factory.mktemp(shape)
        config.dtype, layout = ("bfloat16", dtype) if dtype in LAYOUTS else (dtype, "")
        config.save_pretrained(folder)
        words = folder / "seen.json", folder, *chip, layout, *names
        print(json.dumps(list(map(str, words))), file=forker.stdin, flush=True)
        assert forker.stdout.readline() == "0\n"
        return json.loads((folder / "seen.json").read_text())

    return run


@pytest.mark.parametrize(("shape", "dtype", "chip", "names"), CASES, ids=str)
def test_kernels_fit_the_chip_without_spills(dry_run, shape, dtype, chip, names):
    seen = dry_run(shape, dtype, chip, names)
    assert {one["name"] for one in seen["kernels"]} == set(seen["launched"] if names == ("all",) else names)
    for one in seen["kernels"]:
        assert one["shared_bytes"] <= chip[1] and 32 * one["warps"] * one["registers"] <= 65_536, one
        # Before Hopper, attention keeps its queries in registers too, and a few addresses have to make way.
        assert one["spilled_bytes"] <= (32 if (one["name"], chip) == ("attend", SMALL) else 0), one
        assert one["tensor_cores"] == (one["name"] in (*PRODUCTS, "attend")), one


@pytest.mark.parametrize("case", [case for case in CASES if set(case[3]) & {*PRODUCTS, "all"}], ids=str)
def test_every_tile_deals_its_inputs_to_the_tensor_cores_in_one_order(dry_run, case):
    """In pairs, as Hopper's large instructions do. In fours, other inputs would be summed and rounded together."""
    products = [one for one in dry_run(*case)["kernels"] if one["name"] in PRODUCTS]
    assert {count for one in products for count in one["inputs_side_by_side"]} == {2}


def test_the_widest_heads_fit_the_smaller_gpus_in_fp32(dry_run):
    assert (
        0
        < max(one["shared_bytes"] for one in dry_run("gemma-4b", "float32", SMALL, ("attend",))["kernels"])
        <= SMALL[1]
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_after_warming_up_no_step_compiles_or_waits(dry_run, case):
    assert (dry_run(*case)["late_variants"], dry_run(*case)["syncs"]) == ([], [])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_rotation_has_a_launch_of_its_own(dry_run, case):
    assert "stage_tokens" in dry_run(*case)["launched"] and "rope" not in dry_run(*case)["launched"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_worker_starts_within_the_memory_that_it_is_given(dry_run, case):
    """Beside its weights, pools and activations. The rest of its allowance is for CUDA's context and graphs."""
    assert dry_run(*case)["more_bytes"] < GPU_MEMORY.worker_bytes // 4


def test_a_layer_of_experts_keeps_to_its_launches(dry_run):
    """DeepSeek's thinned form: 12 for each of two attentions, 3 for the dense layer and 10 for the experts."""
    assert max(dry_run(*CASES[5])["launches"].values()) <= 2 * 12 + 3 + 10 + 30


def test_every_kind_of_step_keeps_to_its_launches(dry_run):
    """With one layer, which has 9. Those of the body are recorded, so only the rest cost the host time."""
    launches = dry_run(*CASES[0])["launches"]
    assert len(set(launches.values())) == 1 and max(launches.values()) <= 9 + 30, launches
