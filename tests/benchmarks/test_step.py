"""Rehearse the whole-step benchmark on a CPU, with tiny models in the real layouts."""

import math
import subprocess
import sys

import pytest

from benchmarks.step.__main__ import RELEASE_0_2_0, ROOT

#: `--shrink`: a sequence's tokens and the vocabulary.
SEQUENCE, WORDS = 32, 256


def table(*arguments):
    command = [sys.executable, "-m", "benchmarks.step", "--shrink", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    header, _, *lines = (line[2:-2].split(" | ") for line in done.stdout.splitlines() if line.startswith("|"))
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    for row in rows:  # an unwritten or overwritten buffer would show: this is an untrained model's loss
        assert float(row["Loss"]) == pytest.approx(math.log(WORDS), abs=0.1)
    return rows


def test_one_rank_of_64(tmp_path):
    options = ("--kernels", "fused", "--older", "none", "--micro-batches", 2, 1, "--profile", tmp_path)
    rows = table("megatron.micro_batch_size=3", *options)
    assert [row["Micro-batches"] for row in rows] == ["1", "2"]
    for row in rows:
        tokens = float(row["Tokens/s"].replace(",", "")) * float(row["Step s"])
        assert tokens == pytest.approx(3 * SEQUENCE * int(row["Micro-batches"]), rel=0.2)
    assert "_ExpertsBackward" in (tmp_path / "small-top3-fused.txt").read_text()
    assert (tmp_path / "small-top3-fused.json.gz").stat().st_size


@pytest.mark.matrix
def test_every_model_beside_the_older_release():
    if subprocess.run(["git", "cat-file", "-e", RELEASE_0_2_0], cwd=ROOT).returncode:
        pytest.skip("This checkout lacks the history.")
    rows = table("all", "--kernels", "auto")
    assert len({(row["Model"], row["Job"], row["Micro-batches"]) for row in rows}) == 4 * 2 * 2


@pytest.mark.matrix
def test_balancers():
    rows = table("--micro-batches", 2, "--balancers", "adaptive", "quantile", "aux_loss")
    assert [row["Job"] for row in rows] == ["id", "adaptive", "quantile", "aux_loss", "adaptive, looking"]
    assert [" ms, " in row["Balancing alone"] for row in rows] == [True, True, False, True, False]


def test_an_unknown_release_is_refused_first():
    command = [sys.executable, "-m", "benchmarks.step", "--older", "no-such-commit"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "neither a checkout nor a commit" in done.stderr
