"""scripts/slurm/paths.py: which of a config's paths a container sees."""

import runpy

import pytest

from megatron_patches.config import load_config
from megatron_patches.errors import UserError
from tests.cluster.support import ROOT

main = runpy.run_path(str(ROOT / "scripts/slurm/paths.py"))["main"]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """The working folder is mounted. `far` is beside it, with a data set, a run and a config."""
    for name in ("far/corpus/tokens.bin", "far/plain.idx", "far/run/run.json", "work/mixed/tokens.idx"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    work = tmp_path / "work"
    (work / "linked").symlink_to("../far/corpus")
    (work / "mixed/tokens.bin").symlink_to(tmp_path / "far/corpus/tokens.bin")
    (tmp_path / "far/base.yaml").write_text("extends: tiny")
    (work / "my.yaml").write_text("extends: ../far/base.yaml\nrun: {dir: elsewhere}")
    monkeypatch.chdir(work)
    monkeypatch.delenv("IDBAL_CACHE_DIR", raising=False)

    def run(*words, mount=""):
        main(f"{work}:{work}{mount}", str(work), str(work / "run"), *words)
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("words", "folder"),
    [
        (["tiny", "data=../far/corpus"], "far/corpus"),
        (["tiny", "data=[0.5, mixed, 0.5, linked]"], "far/corpus"),
        (["tiny", "data=linked"], "far/corpus"),
        (["tiny", "megatron.data_path=1 ../far/plain"], "far"),
        (["tiny", "megatron.tokenizer_model=../far/plain.idx"], "far"),
        (["tiny", "megatron.load=../far/run"], "far/run"),
        (["tiny", "megatron.data_cache_path=../far/new"], "far"),
        (["my.yaml"], "far"),
    ],
)
def test_an_unseen_path_is_refused_with_a_mount_that_works(check, tmp_path, words, folder):
    with pytest.raises(UserError, match=f"would not see. Add --mount {tmp_path / folder}$"):
        check(*words)
    assert not check(*words, mount=f",{tmp_path / folder}:{tmp_path / folder}").out.strip()


def test_plan_is_told_where_a_mount_comes_from(check, tmp_path):
    words = (
        "data=[0.5, /in/corpus, 0.5, /in/plain]",
        "megatron.load=/in/run",
        "megatron.tokenizer_model=a/b",
    )
    config = load_config("tiny", check("tiny", *words, mount=f",{tmp_path}/far:/in:ro").out.splitlines())
    assert config.data == ["0.5", f"{tmp_path}/far/corpus", "0.5", f"{tmp_path}/far/plain"]
    assert config.megatron["load"] == f"{tmp_path}/far/run" and "tokenizer_model" not in config.megatron


def test_a_compile_cache_that_would_die_with_the_container_is_refused(check, tmp_path, monkeypatch):
    monkeypatch.setenv("IDBAL_CACHE_DIR", str(tmp_path / "far/cache"))
    with pytest.raises(UserError, match=f"IDBAL_CACHE_DIR is .* Add --mount {tmp_path}/far$"):
        check("tiny")


def test_a_replaced_run_dir_is_announced(check, tmp_path):
    assert "add --out elsewhere" in check("my.yaml", mount=f",{tmp_path}:{tmp_path}").err
