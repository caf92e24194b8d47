import functools
import shutil

import pytest

from tests.training.nano import train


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
