import functools
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import te
from tests.training.nano import train

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# No test may reach a server, or find the developer's wandb login.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ.pop("WANDB_API_KEY", None)
if os.environ.get("IDBAL_TEST_GPU"):  # or each run compiles its kernels anew
    os.environ.setdefault("IDBAL_CACHE_DIR", str(Path(__file__).parent.parent / "runs/compile-cache"))


def pytest_configure(config):
    config.addinivalue_line("markers", "te: runs Transformer Engine's Python on a CPU; run by `make test-te`")


def pytest_runtest_setup(item):
    if item.get_closest_marker("te") and not te.FOLDER.is_dir():
        pytest.skip("runs in `make test-te`")
    if item.get_closest_marker("gpu") and not os.environ.get("IDBAL_TEST_GPU"):
        pytest.skip("runs in scripts/gpu_check.py")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """`shared(*overrides, ranks=1)`: the folder of a run that is trained once. Copy it to change it."""

    @functools.cache
    def run(*overrides, ranks=1):
        folder = tmp_path_factory.mktemp("shared") / "run"
        train(folder, *overrides, ranks=ranks).ok()
        return folder

    return run


@pytest.fixture
def copy(tmp_path):
    return lambda folder, name="run": shutil.copytree(folder, tmp_path / name)
