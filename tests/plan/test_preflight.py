"""Nothing doomed reaches the queue: `plan` refuses it, and names a setting that works."""

import re
import shutil

import pytest
from torch.distributed.checkpoint.metadata import TensorProperties

from megatron_patches.data.builtin import builtin_corpus
from megatron_patches.data.indexed import read_tokens
from megatron_patches.data.prepare import prepare
from tests.plan.planning import plan as plan_on_64
from tests.support.training import EP, PP
from tests.training.nano import NANO, train
from tests.training.test_resume import SHARDED, contents


def plan(*overrides, gpus=1, **options):
    return plan_on_64(NANO, *overrides, gpus=gpus, **options)


def advised(refusal):
    """The settings in a refusal's last sentence."""
    assert isinstance(refusal, str), "it was accepted"
    return re.findall(r"[\w.]+=[^\s,;]*[^\s,;.]", refusal.rpartition(". ")[2])


@pytest.fixture(scope="module")
def corpus():
    return builtin_corpus(print)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    (folder / "text.jsonl").write_text("".join(f'{{"text": "line {n * n} of text"}}\n' for n in range(400)))
    prepare([str(folder / "text.jsonl")], folder / "data", None, vocab_size=512, workers=1)
    return folder / "data"


def test_data_that_is_missing_mixed_changed_or_does_not_fit_is_refused(corpus, other, tmp_path):
    changed = shutil.copytree(other, tmp_path / "changed")
    with (changed / "tokens.bin").open("r+b") as file:
        file.write(b"\x07\x00\x07\x00")
    plain = (f"data={corpus}/tokens", "megatron.padded_vocab_size=4096")
    for overrides, words in [
        (["data=missing"], "missing does not exist"),
        (["data=[]", "megatron.train_data_path=missing", *plain[1:]], "brings no tokenizer"),
        ([f"data=[{corpus}, {other}]"], "have different tokenizers"),
        ([f"data={changed}"], "holds other tokens"),
        (
            [*plain, "megatron.tokenizer_type=NullTokenizer", "megatron.vocab_size=100"],
            "does not fit the data",
        ),
        (
            [*plain, "megatron.tokenizer_type=Llama2Tokenizer", "megatron.tokenizer_model=gone.model"],
            "gone.model does not exist",
        ),
        (
            [*plain, "megatron.tokenizer_type=Llama2Tokenizer", f"megatron.tokenizer_model={NANO}"],
            "cannot load the Llama2Tokenizer",
        ),
    ]:
        assert words in plan(*overrides)


def test_only_a_job_that_is_submitted_needs_data_and_a_place(tmp_path):
    without = ("data=[]", "megatron.padded_vocab_size=1024")
    assert "No data is set" in plan(*without)["text"]
    assert "No data is set" in plan(*without, ready=True)
    (tmp_path / "file").touch()
    assert "cannot be written" in plan(f"run.dir={tmp_path}/file/run", ready=True)


def test_far_too_many_epochs_are_refused_until_they_are_asked_for(other, tmp_path):
    flags = (f"data={other}", "megatron.split=100,0,0", "megatron.eval_iters=0", "megatron.train_iters=90000")
    epochs = 90_000 * 4 * 32 / len(read_tokens(f"{other}/tokens"))
    refusal = plan(*flags)
    assert f"{epochs:,.2f} epochs" in refusal
    assert f"{epochs:,.2f} epochs" in plan(*flags, *advised(refusal))["text"]
    train(tmp_path / "run", *flags, "max_epochs=2").refused("the limit is 2")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", ["log_energy=true", "moe_token_dispatcher_type=flex", "async_save=true"])
def test_a_missing_package_is_refused_unless_an_image_may_have_it(flag, tmp_path):
    refusal = plan(f"megatron.{flag}")
    assert "Install " in refusal
    assert "fits" in plan(f"megatron.{flag}", *advised(refusal))["text"]
    train(tmp_path / "run", f"megatron.{flag}").refused(refusal)
    if "log_energy" in flag:
        assert "that my.sqsh has" in plan(f"megatron.{flag}", ready=True, image="my.sqsh")["text"]


def test_transformer_engines_flags_need_it_where_the_job_runs():
    flag = "megatron.fp8=hybrid"
    assert "needs Transformer Engine" in plan(flag, ready=True)
    assert "fits" in plan(flag, ready=True, image="my.sqsh")["text"]


def test_a_start_that_is_missing_cut_short_at_the_end_or_of_another_model_is_refused(shared, copy, other):
    source, cut = shared(), copy(shared())
    next(cut.glob("checkpoints/iter_0000004/*.distcp")).write_bytes(b"")
    begin = f"megatron.pretrained_checkpoint={source}"
    for overrides, words in [
        (["megatron.load=missing"], "holds no checkpoint"),
        ([f"megatron.load={source}"], "Raise megatron.train_iters"),
        ([f"megatron.pretrained_checkpoint={cut}"], "not a whole checkpoint"),
        ([begin, f"data={other}"], "tokenizer does not fit the model"),
        ([begin, "megatron.num_experts=16"], "does not fit this model"),
        ([f"megatron.load={source}", "megatron.ckpt_step=2", "megatron.adam_beta2=0.5"], "0.95 -> 0.5"),
    ]:
        assert words in plan(*overrides)
    assert "fits" in plan(begin, "balancer=quantile", "kernels=megatron", EP, gpus=2)["text"]


def test_the_runs_folder_is_checked_as_the_job_would_and_left_alone(shared, other):
    folder = shared()
    before, run = contents(folder), f"run.dir={folder}"
    assert "fits" in plan(run, "megatron.train_iters=8", "megatron.seed=1234", gpus=2, ready=True)["text"]
    assert "megatron.lr: 0.001 -> 0.002" in plan(run, "megatron.lr=2e-3")
    assert "megatron.fp8: None -> hybrid" in plan(run, "megatron.fp8=hybrid")
    assert "data: " in (refusal := plan(run, f"data={other}", "balancer.kd=0")) and "balancer.kd" in refusal
    assert "already at step 4" in plan(run, "megatron.train_iters=3")
    assert "inside the run folder" in plan(f"{run}/checkpoints")
    assert contents(folder) == before


def test_a_layout_that_cannot_load_the_checkpoint_is_refused_and_never_advised(shared):
    run = (f"run.dir={shared(SHARDED)}", SHARDED)
    refusal = plan(*run, PP, gpus=2)
    assert "cannot load the optimizer state" in refusal
    assert "megatron.pipeline_model_parallel_size=1" in refusal
    count, advice = re.search(r"can work on (\d+) GPUs: (.*)", plan(*run, gpus=8)).groups()
    assert "fits" in plan(*run, *advice.split(), gpus=int(count))["text"]


class NewerTorch:
    """Saves as torch 2.16 does, with a further field in each tensor's properties."""

    def on_train_start(self, context):
        known = TensorProperties.__getstate__
        TensorProperties.__getstate__ = lambda properties: (*known(properties), None)


def test_a_run_from_an_image_with_a_newer_torch_can_be_planned_and_resumed(tmp_path):
    train(tmp_path, "megatron.train_iters=1", probe=NewerTorch()).ok()
    assert "fits" in plan(f"run.dir={tmp_path}", ready=True)["text"]
    assert "resuming after step 1" in train(tmp_path, "megatron.train_iters=2").ok().output
