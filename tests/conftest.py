import functools
import os
import secrets
import shutil
import signal

import pytest
from hypothesis import settings

from support.checkpoints import write_checkpoint
from support.planting import Plants

# So that no test makes a key file in the user's home.
os.environ["BATON_SECRET"] = secrets.token_hex()
# A shell's background jobs ignore Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random checkpoint, by its name in CONFIGS. Tests must not change it."""
    return functools.cache(lambda name: write_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def plants(tmp_path_factory):
    return Plants(tmp_path_factory.mktemp("plants"))


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda name: shutil.copytree(tiny(name), tmp_path / name)
