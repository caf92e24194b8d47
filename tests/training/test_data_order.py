"""A run reads the data that it was given, each sample evenly, to its end."""

import collections
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from megatron_patches import load_run
from megatron_patches.train import sample_order
from tests.support import oracles
from tests.support.documents import PLAIN, Batches, assert_even, data, numbered, stock_data_set
from tests.support.training import EP, PP, TP
from tests.training.nano import train, trained

NO_VALIDATION = ("megatron.split=100,0,0", "megatron.eval_iters=0")
CONSTANT = ("megatron.lr_decay_style=constant", "megatron.save_interval=100")
SCHEDULE = ("megatron.global_batch_size=null", "megatron.step_batch_size_schedule=0:2 128:8")
BY_SAMPLES = ("megatron.train_iters=null", "megatron.lr_decay_iters=null")
matrix = pytest.mark.matrix


def read(folder, *flags, **options):
    """The rows that the first rank trains on, and what the job prints."""
    outcome = train(folder, *PLAIN, *CONSTANT, *flags, probe=Batches(), **options).ok()
    return outcome.results[0], outcome.output


def megatrons(prefixes, samples, cache, weights=None, length=32, seed=1234):
    """Stock Megatron's training set."""
    config = GPTDatasetConfig(
        *(seed, length, (prefixes, weights)),
        split="100,0,0",
        path_to_cache=str(cache),
        tokenizer=SimpleNamespace(eod=-2, eos=-2, vocab_size=None, unique_identifiers=""),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]


def rows_of(dataset, count):
    return [dataset[index]["tokens"].tolist() for index in range(count)]


@given(st.lists(st.integers(1, 12), min_size=2, max_size=8), st.integers(1, 9), st.integers(1, 30))
def test_no_token_gets_two_passes_ahead_and_a_longer_run_starts_alike(
    tmp_path_factory, lengths, length, count
):
    folder, tokens = tmp_path_factory.mktemp("order"), sum(lengths)
    prefix = stock_data_set(folder / "a", np.split(np.arange(tokens), np.cumsum(lengths)[:-1]))
    orders = []
    for samples in (count, count + 17):
        dataset = megatrons([prefix], 0, folder, length=length)
        sample_order.lengthen(dataset, samples)
        orders.append(rows_of(dataset, samples))
    assert orders[1][:count] == orders[0]
    passes = np.zeros(tokens, int)
    for row in orders[1]:
        np.add.at(passes, row, 1)
        assert passes.max() - passes.min() <= 1


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 200))
def test_a_blend_of_any_weights_has_all_its_samples(tmp_path_factory, weights, count):
    folder = tmp_path_factory.mktemp("blend")
    prefixes = [numbered(folder / f"set{n}", 1, first=n, length=5) for n in range(len(weights))]
    blend = sample_order.lengthen_blend(megatrons(prefixes, 0, folder, weights, length=4), weights, count, {})
    drawn = collections.Counter(row[0] for row in rows_of(blend, count))
    assert all(abs(drawn[n] - count * weight / sum(weights)) <= 2 for n, weight in enumerate(weights))


@pytest.mark.parametrize("weights", [None, [0.7, 0.3]])
def test_within_one_epoch_the_order_is_megatrons(tmp_path, weights):
    sets = [numbered(tmp_path / "a", 40), numbered(tmp_path / "b", 40, 40)][: 2 if weights else 1]
    items = [0.7, sets[0], 0.3, sets[1]] if weights else sets
    rows, _ = read(tmp_path / "run", data(*items), *NO_VALIDATION)
    assert rows == rows_of(megatrons(sets, 16, tmp_path, weights), 16)


@pytest.mark.parametrize("loader", ["single", "cyclic"])
def test_an_extended_run_goes_on_in_its_order(tmp_path, loader):
    flags = (data(numbered(tmp_path / "a", 40)), *NO_VALIDATION, f"megatron.dataloader_type={loader}")
    first, said = read(tmp_path / "run", *flags, "megatron.train_iters=15")
    assert f"Data: 1.50 epochs of {tmp_path / 'a'} (1,280 training tokens)" in said
    second, said = read(tmp_path / "run", *flags, "megatron.train_iters=19")
    assert "Data: 1.90 epochs" in said and len(first + second) == 76
    assert_even(first + second, range(40))
    if loader == "single":  # a new run that starts from its checkpoint takes the order along
        third, _ = read(
            tmp_path / "next", *flags, "megatron.train_iters=22", f"megatron.load={tmp_path / 'run'}"
        )
        assert_even(first + second + third, range(40))


@pytest.mark.parametrize("length", [32, pytest.param(3, id="too short for a validation sample")])
def test_a_blend_without_weights_trains_past_its_epoch(tmp_path, length):
    sets = numbered(tmp_path / "a", 200, length=length), numbered(tmp_path / "b", 100, 200, length)
    steps = 6 if length == 32 else 18
    rows, said = read(tmp_path / "run", data(*sets), "megatron.split=99,1,0", f"megatron.train_iters={steps}")
    run, from_b = load_run(tmp_path / "run"), sum(row[0] >= 200 for row in rows)
    assert run.steps[-1] == steps and "Finished" in said
    assert from_b == len(rows) // 3
    assert said.count("Data: 0.081 epochs" if length == 32 else "Data: 2.59 epochs") == 2


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ((*SCHEDULE, "megatron.train_iters=6"), [2, 2, 8, 8, 8, 8]),
        ((*SCHEDULE, *BY_SAMPLES, "megatron.train_samples=30", "balancer=adaptive"), [2, 2, 8, 8, 8, 8]),
        ((*BY_SAMPLES, "megatron.train_samples=19"), [4, 4, 4, 4]),
    ],
)
def test_batch_schedules_and_train_samples_train_through_and_resume(tmp_path, flags, sizes):
    sets = numbered(tmp_path / "a", 10), numbered(tmp_path / "b", 10, 10)
    flags = (data(1, sets[0], 1, sets[1]), "megatron.split=80,20,0", *flags)
    rows, said = read(tmp_path / "whole", *flags)
    assert f"Finished at step {len(sizes)}" in said and len(rows) == sum(sizes)
    assert load_run(tmp_path / "whole").counts[:, 0].sum(-1).tolist() == [32 * 3 * size for size in sizes]
    assert_even(rows, range(8))
    parts = [read(tmp_path / "run", *flags, *stop)[0] for stop in (["megatron.exit_interval=2"], [])]
    assert parts[0] + parts[1] == rows
    oracles.assert_same_records(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    "layout",
    [
        (EP, "megatron.micro_batch_size=1"),
        pytest.param((TP,), marks=matrix),
        pytest.param(
            (
                PP,
                "megatron.micro_batch_size=1",
                "megatron.num_layers=4",
                "megatron.num_virtual_stages_per_pipeline_rank=2",
            ),
            marks=matrix,
        ),
    ],
)
def test_two_ranks_lengthen_a_blend_under_a_schedule(tmp_path, layout):
    sets = numbered(tmp_path / "a", 5), numbered(tmp_path / "b", 5, 5)
    run = trained(
        tmp_path / "run", *PLAIN, data(*sets), "megatron.split=80,20,0", *SCHEDULE, *layout, ranks=2
    )
    assert run.counts[:, 0].sum(-1).tolist() == [32 * 3 * size for size in (2, 2, 8, 8)]


def test_a_batch_size_that_the_layout_cannot_run_is_refused_at_the_start(tmp_path):
    later = "megatron.step_batch_size_schedule=0:2 128:3"
    train(tmp_path, SCHEDULE[0], later).refused("step_batch_size_schedule (3) is not a multiple")
    train(tmp_path, SCHEDULE[1]).refused("Add megatron.global_batch_size=null")
    train(tmp_path, SCHEDULE[0], "megatron.step_batch_size_schedule=4").refused(
        "takes tokens and batch sizes"
    )


def test_less_validation_or_a_smaller_batch_after_a_checkpoint_does_not_run_out(tmp_path):
    sets = data(1, numbered(tmp_path / "a", 10), 1, numbered(tmp_path / "b", 10, 10))
    flags = (sets, "megatron.split=80,20,0")
    read(tmp_path / "run", *flags, "megatron.eval_iters=5")
    smaller = (f"megatron.load={tmp_path / 'run'}", "megatron.global_batch_size=2", "megatron.train_iters=8")
    assert len(read(tmp_path / "next", *flags, *smaller)[0]) == 8


def test_a_phase_never_replays_the_one_before(tmp_path):
    phases = (*BY_SAMPLES, "megatron.train_samples=16", "megatron.phase_transition_iterations=2")
    flags = (data(numbered(tmp_path / "a", 16)), *NO_VALIDATION, *phases)
    rows = [row for _ in range(2) for row in read(tmp_path / "run", *flags)[0]]
    assert sorted(row[0] for row in rows) == list(range(16))


def test_under_another_blend_old_data_go_on_and_new_data_start_at_their_start(tmp_path):
    old, new = numbered(tmp_path / "a", 24), numbered(tmp_path / "b", 7, 24)
    rows, _ = read(tmp_path / "run", data(old), *NO_VALIDATION)
    flags = (
        data(1, old, 1, new),
        *NO_VALIDATION,
        f"megatron.load={tmp_path / 'run'}",
        "megatron.train_iters=10",
    )
    for stop in (["megatron.exit_interval=7"], []):
        more, said = read(tmp_path / "next", *flags, *stop)
        assert f"1.17 epochs of {old}" in said and f"1.71 epochs of {new}" in said  # 28 / 24 and 12 / 7
        rows += more
    assert len(rows) == 40
    assert_even(rows, range(24))
    assert_even(rows, range(24, 31))


class Fails:
    def on_train_step_start(self, context):
        raise RuntimeError("a fault in step 1")


@pytest.mark.parametrize("shared_cache", [False, True])
def test_data_that_are_replaced_after_a_failed_start_are_read_whole(tmp_path, shared_cache):
    flags = (data(numbered(tmp_path / "a", 20)), *NO_VALIDATION)
    flags += (f"megatron.data_cache_path={tmp_path / 'cache'}",) * shared_cache
    train(tmp_path / "run", *PLAIN, *CONSTANT, *flags, probe=Fails()).refused("a fault in step 1")
    numbered(tmp_path / "a", 5000)
    rows, said = read(tmp_path / "run", *flags)
    assert "(160,000 training tokens)" in said
    assert rows == rows_of(megatrons([str(tmp_path / "a")], 16, tmp_path / "stock"), 16)


@pytest.mark.parametrize("flag", ["data", "megatron.train_data_path", "megatron.data_args_path"])
def test_a_run_knows_its_data_by_content(tmp_path, flag):
    def named(prefix):
        (tmp_path / "list").write_text(str(prefix))
        if flag == "megatron.train_data_path":
            return (*PLAIN, f"{flag}={prefix}", "megatron.split=null", "megatron.eval_iters=0")
        return (*PLAIN, f"{flag}={tmp_path / 'list' if 'args' in flag else prefix}", "megatron.eval_iters=0")

    trained(tmp_path / "run", *named(numbered(tmp_path / "a", 100)), "megatron.exit_interval=2")
    for suffix in ("bin", "idx"):
        shutil.copy(tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}")
    numbered(tmp_path / "a", 100, first=1)
    train(tmp_path / "run", *named(tmp_path / "a")).refused("holds a run with other settings", "data: ")
    assert trained(tmp_path / "run", *named(tmp_path / "b")).steps.tolist() == [1, 2, 3, 4]


def test_full_validation_reads_a_blend_without_weights_once(tmp_path):
    sets = data(numbered(tmp_path / "a", 20), numbered(tmp_path / "b", 20, 20))
    flags = ("megatron.split=80,20,0", "megatron.full_validation=true", "megatron.micro_batch_size=1")
    validation = trained(tmp_path / "run", *PLAIN, sets, *flags).validation
    assert validation["step"].tolist() == [2, 4] and np.isfinite(validation["lm_loss"]).all()
