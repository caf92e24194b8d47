import functools
import shutil
from types import SimpleNamespace

import pytest

from megatron_patches.data.prepare import prepare
from tests.data.conftest import write_jsonl
from tests.export.conftest import own_module_cache  # noqa: F401
from tests.importer.support import TEXTS, imported, save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(name, ...)`: a Hugging Face folder, and its import."""

    @functools.cache
    def make(name, **options):
        folder = tmp_path_factory.mktemp("model")
        source = save_model(folder / "hf", name, **options)
        return SimpleNamespace(source=source, base=imported(source, folder / "base"))

    return make


@pytest.fixture(scope="session")
def data(model, tmp_path_factory):
    """All of these models have one tokenizer."""
    folder = tmp_path_factory.mktemp("data")
    prepare(
        [write_jsonl(folder / "corpus.jsonl", 3 * TEXTS)],
        folder / "data",
        str(model("qwen3").base),
        workers=1,
    )
    return folder / "data"


@pytest.fixture
def source(model, tmp_path):
    """A copy to change."""
    return shutil.copytree(model("deepseek", mtp=True).source, tmp_path / "hf")
