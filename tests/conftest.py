"""Slow imports wait for their fixtures, since the process that only hands out the tests reads this file first."""

import fcntl
import functools
import gc
import os
import secrets
import shutil
import signal
import tempfile

import pytest
import quick_start
from hypothesis import settings

# For the environment that it sets.
import support  # noqa: F401

# They start first, so that none of them is left running alone at the end.
LONGEST_FILES = [
    *("test_dry_gpu.py", "test_simulator.py", "test_gpu_benchmark.py", "test_same_answer.py", "test_cluster.py"),
    *("test_examples.py", "test_ranks.py", "test_torch.py", "test_attention.py"),
]

# So that no test makes a key file in the user's home.
os.environ["BATON_SECRET"] = secrets.token_hex()
# A shell's background jobs ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# PyTorch, transformers and the clients make millions of objects, and each full collection walks them all.
gc.set_threshold(100_000)


def pytest_configure(config):
    """Every process that the tests start imports `quick_start` too. Parallel test processes inherit the settings."""
    if "BATON_TEST_SCANS" not in os.environ:
        os.environ["BATON_TEST_SCANS"] = scans = tempfile.mkdtemp(prefix="baton-scans-")
        config.add_cleanup(functools.partial(shutil.rmtree, scans))
        folders = os.path.dirname(quick_start.__file__), os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    rank = {name: index for index, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: rank.get(item.path.name, len(rank)))


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    # nanobind would report frozen objects as leaks.
    gc.unfreeze()


def _written_once(tmp_path_factory, label, write):
    # Parallel test processes share the folder above their own.
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    @functools.cache
    def folder_of(name):
        with (shared / f"{label}-{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder := shared / f"{label}-{name}").exists():
                write(tmp_path_factory.mktemp(name), name).rename(folder)
        return folder

    return folder_of


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random checkpoint, by its name in CONFIGS. Tests must not change it."""
    from support.checkpoints import write_checkpoint

    return _written_once(tmp_path_factory, "tiny", write_checkpoint)


@pytest.fixture(scope="session")
def four_heads(tmp_path_factory):
    """The same in 16 bits, for one, two or four ranks."""
    import torch

    from support.checkpoints import with_four_heads, write_checkpoint

    def write(folder, name):
        return write_checkpoint(folder, name, torch.float16, **with_four_heads(name))

    return _written_once(tmp_path_factory, "four-heads", write)


@pytest.fixture(scope="module")
def plants(tmp_path_factory):
    from support.planting import Plants

    return Plants(tmp_path_factory.mktemp("plants"))


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny(name), tmp_path / name)
