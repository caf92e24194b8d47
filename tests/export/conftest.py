import functools
import shutil
from types import SimpleNamespace

import pytest

from tests.export.support import exported, observed

ARCHITECTURES = ("qwen3.8-next", "qwen3-next")


@pytest.fixture(scope="session", autouse=True)
def own_module_cache(tmp_path_factory):
    """transformers copies an export's code into the user's cache."""
    from transformers import dynamic_module_utils

    folder = str(tmp_path_factory.getbasetemp() / "modules")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", folder)
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def seed(tmp_path_factory):
    """`seed(architecture)`: a run of two steps whose bias decides many choices, and its export."""

    @functools.cache
    def make(architecture):
        folder = tmp_path_factory.mktemp("seed")
        run = folder / "run"
        expected = observed(run, f"architecture={architecture}", "balancer.ki=0.3", "megatron.train_iters=2")
        return SimpleNamespace(run=run, expected=expected, out=exported(run, folder / "out"))

    return lambda architecture=ARCHITECTURES[0]: make(architecture)


@pytest.fixture(params=ARCHITECTURES)
def each_seed(request, seed):
    return seed(request.param)


@pytest.fixture
def run(seed, tmp_path):
    """A copy to change."""
    return shutil.copytree(seed().run, tmp_path / "run")
