"""The parts of `idbal check` that need no ranks, at sizes and on devices that the other tests cannot have."""

import os
from collections import Counter
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.check import cost, links, scratch, slow_nodes
from megatron_patches.check.child import Ending
from megatron_patches.check.lines import name_ranks
from megatron_patches.check.ranks import blame
from megatron_patches.check.real_model import Record, StepRecord
from megatron_patches.check.survey import Remaining
from megatron_patches.errors import UserError
from megatron_patches.metrics.throughput import peak_tflops

H100 = "NVIDIA H100 80GB HBM3"


def cluster(nodes, gpus=8):
    ranks = range(nodes * gpus)
    return [list(ranks[node * gpus :][:gpus]) for node in range(nodes)], [
        f"n{rank // gpus}" for rank in ranks
    ]


@given(st.integers(1, 40))
def test_a_whole_tournament_has_each_pair_once(players):
    games = [tuple(sorted(pair)) for pairs in links.tournament(players, 100) for pair in pairs]
    assert sorted(games) == list(combinations(range(players), 2))


@given(st.lists(st.integers(1, 8), min_size=1, max_size=20))
def test_no_rank_has_two_partners_at_once(sizes):
    nodes = [list(range(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]
    for pairs in (pairs for rounds in links.pairings(nodes).values() for pairs in rounds):
        assert pairs and set(Counter(rank for pair in pairs for rank in pair).values()) == {1}


@given(st.integers(3, 128), st.data())
def test_one_slow_nic_is_named_and_its_partners_are_not(count, data):
    nodes, hosts = cluster(count)
    slow, measured = data.draw(st.integers(0, len(hosts) - 1)), [links.Measured() for _ in hosts]
    rounds = links.pairings(nodes)[links.BETWEEN]
    assert len(rounds) == 3
    for pair in (pair for pairs in rounds for pair in pairs):
        seconds = (0.03 if slow in pair else 0.01) * (1 + sum(pair) % 5 / 10)
        for rank in pair:
            measured[rank].note(links.BETWEEN, seconds, 4e8)
    line = slow_nodes.judge(measured, nodes, hosts, gpu=True)
    assert line.status == "FAILED" and line.detail.count("is slow") == 1
    assert f"node {slow // 8} is slow (rank {slow} on n{slow // 8})" in line.detail


def test_a_throttled_gpu_is_slow_but_a_busy_cpu_is_not():
    assert links.slow_ranks(links.PRODUCTS, [0.030, 0.033, 0.031, 0.045], gpu=True)[1] == [3]
    assert links.slow_ranks(links.PRODUCTS, [0.001, 0.001, 0.001, 0.020], gpu=False)[1] == []


def test_the_rank_that_others_wait_for_comes_first():
    _, hosts = cluster(2)
    waiting = Ending(
        "in step 3", 7, frame="in all_reduce (torch/distributed/distributed_c10d.py:1)", timed_out=True
    )
    endings = [waiting] * 16
    endings[11] = Ending("in step 3", 7, frame="in read (loader.py:5)")
    _, first, second = blame(endings, hosts, 300).split("\n")
    assert first == "rank 11 on n1, while in step 3: in read (loader.py:5)"
    assert second.startswith("ranks 0-10, 12-15 on n0, n1, while")
    assert blame([None] * 16, hosts, 300) is None


def test_a_thousand_ranks_fit_a_line():
    assert name_ranks(range(1024), cluster(128)[1]) == "ranks 0-1023 on n0, n1, n2, n3, and 124 more"


def test_the_cost_leaves_out_compiling_and_counts_saves_and_validations():
    """Steps of 2 s, but the first two take 100 s, and a save of 36 s follows the fifth."""
    starts = [0, 100, 200, 202, 204, 242, 244]
    steps = {
        n: StepRecord(at, tokens=4_000_000, operations=n * 64 * 989e12) for n, at in enumerate(starts, 1)
    }
    records = [Record(steps, saved_step=5, save_wait=36, validation=18)] * 64
    assert cost.speed(records, H100).detail == (
        "2,000,000 tokens/s, 2 s a step, 494 TFLOP/s a rank; MFU 50.0% of 989 TFLOP/s"
    )
    assert "no MFU: the peak of Z9 is not known" in cost.speed(records, "Z9").detail
    survey = SimpleNamespace(gpu=H100, remaining=Remaining(18_000, 72 * 10**9, 100, 200, 3))
    assert cost.whole_run(records, survey).detail.startswith("768 GPU-hours, or 12 hours")  # 10 + 1 + 1


def test_peaks_by_the_names_that_torch_gives():
    names = (H100, "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA H20", "NVIDIA A100-SXM4-80GB", "NVIDIA A10")
    assert list(map(peak_tflops, names)) == [989, 756, 989, 148, 312, 125]
    assert not any(map(peak_tflops, (None, "NVIDIA RTX A1000", f"{H100} MIG 1g.10gb")))


def test_a_killed_checks_folder_is_removed_and_a_live_ones_is_not(tmp_path):
    (killed := tmp_path / ".idbal-check-killed").mkdir()
    (killed / "lock").write_text("process 1 on n0")
    live = scratch.Scratch(tmp_path / "run", None)
    assert list(tmp_path.iterdir()) == [live.path]
    if (pid := os.fork()) == 0:  # a process is never refused its own lock
        try:
            scratch.Scratch(tmp_path / "run", None)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert live.path.exists() and len(list(tmp_path.iterdir())) == 2


def test_the_scratch_folder_follows_a_link_and_never_lies_in_the_run(tmp_path):
    (run := tmp_path / "disk" / "run").mkdir(parents=True)
    (tmp_path / "link").symlink_to(run)
    assert scratch.Scratch(tmp_path / "link", None).path.parent == run.parent
    with pytest.raises(UserError, match="outside the run's"):
        scratch.Scratch(tmp_path / "link", run)
