"""Checkpoints travel between stock Megatron and ours, and between balancers."""

import sys

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from tests.hooks.stock_models import MIXTRAL
from tests.support import oracles
from tests.support.ranks import on_ranks
from tests.support.training import as_callback, routers, train, trained
from tests.training import nano

SIGMOID = ["--moe-router-score-function", "sigmoid", "--moe-aux-loss-coeff", "0"]
QUANTILE = [*SIGMOID, "--moe-router-load-balancing-type", "quantile_balancing"]
STOCK_BALANCING = {
    "sign": [*SIGMOID, "--moe-router-load-balancing-type", "none", "--moe-router-enable-expert-bias"],
    "quantile": [*QUANTILE, "--moe-router-quantile-balancing-estimation-scope", "global_batch"],
    "none": [],
    "micro-batch quantile": QUANTILE,
}
#: MIXTRAL as a config.
SAME_MODEL = """
architecture: megatron
run: {loads_every: 1}
megatron: {num_layers: 2, num_experts: 8, moe_router_topk: 2, hidden_size: 32, ffn_hidden_size: 32,
  num_attention_heads: 4, group_query_attention: true, num_query_groups: 2, swiglu: true,
  position_embedding_type: rope, disable_bias_linear: true, untie_embeddings_and_output_weights: true,
  hidden_dropout: 0, attention_dropout: 0, init_method_std: 0.2, seq_length: 16, micro_batch_size: 2,
  global_batch_size: 8, train_iters: 2, lr: 1e-3, eval_iters: 0, mock_data: true,
  tokenizer_type: NullTokenizer, vocab_size: 128, split: "90,10,0", normalization: RMSNorm}
"""


class Loaded:
    def on_data_init_start(self, context):
        self.result = {
            "step": context.train_state.iteration,
            "weights": np.stack([router.weight.detach().numpy().copy() for router in routers(context)]),
            "bias": [
                None if r.expert_bias is None else r.expert_bias.numpy().copy() for r in routers(context)
            ],
        }


def stock_megatron(*flags, callbacks=0):
    """Megatron's own model, routers and checkpoints; only adapted to the CPU."""
    from megatron_patches.hardware import Hardware
    from megatron_patches.train.adapt import adapt_megatron

    adapt_megatron(Hardware())
    from megatron.core import dist_checkpointing

    from megatron_patches.hooks import BalancerCallback
    from tests.hooks import pretrain_gpt

    sys.argv[1:], probe, load = (
        [*MIXTRAL, "--eval-iters", "0", *map(str, flags)],
        Loaded(),
        dist_checkpointing.load,
    )
    pretrain_gpt.main([*(BalancerCallback() for _ in range(callbacks)), as_callback(probe)])
    return probe.result | {"load is patched": dist_checkpointing.load is not load}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "mixtral.yaml").write_text(SAME_MODEL)
    return tmp_path / "mixtral.yaml"


def stock_checkpoint(folder, balancing):
    on_ranks(stock_megatron, *STOCK_BALANCING[balancing], "--save", folder, "--save-interval", 4).ok()
    return folder


def routers_in(checkpoint, name):
    tensors = oracles.saved_tensors(checkpoint, f"router.{name}")
    tensors = [tensors[key] for key in sorted(tensors) if not key.startswith("optimizer")]
    return torch.stack(tensors).squeeze(0).numpy() if tensors else None


@pytest.mark.parametrize("balancing", ["sign", "quantile", "none"])
def test_a_stock_checkpoint_starts_an_id_run_and_keeps_its_bias(tmp_path, config, balancing):
    stock = stock_checkpoint(tmp_path / "stock", balancing)
    start = f"megatron.pretrained_checkpoint={stock}"
    (loaded,) = train(tmp_path / "run", start, config=config, probe=Loaded()).ok().results
    bias, run = routers_in(stock / "iter_0000004", "expert_bias"), load_run(tmp_path / "run")
    assert bias is None if balancing == "none" else bias.any()
    np.testing.assert_array_equal(loaded["weights"], routers_in(stock / "iter_0000004", "weight"))
    np.testing.assert_array_equal(loaded["bias"], 0 if bias is None else bias)
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts, np.array(loaded["bias"])), atol=1e-7)


def test_a_stock_run_continues_under_id_with_its_optimizer(tmp_path, config):
    stock = stock_checkpoint(tmp_path / "stock", "sign")
    run = trained(tmp_path / "run", f"megatron.load={stock}", "megatron.train_iters=6", config=config)
    bias = routers_in(stock / "iter_0000004", "expert_bias")
    assert run.steps.tolist() == [5, 6]
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts, bias), atol=1e-7)


def test_a_bias_that_acts_on_logits_is_refused(tmp_path, config):
    stock = stock_checkpoint(tmp_path / "stock", "micro-batch quantile")
    train(tmp_path / "run", f"megatron.pretrained_checkpoint={stock}", config=config).refused(
        "micro-batch quantile"
    )


@pytest.mark.parametrize(
    ("balancer", "balancing"), [("id", "sign"), ("quantile", "quantile"), ("aux_loss", "none")]
)
def test_stock_megatron_resumes_our_checkpoint(tmp_path, config, balancer, balancing):
    run = trained(tmp_path / "run", f"balancer={balancer}", config=config)
    load = ("--load", tmp_path / "run" / "checkpoints", "--override-opt-param-scheduler")
    (loaded,) = on_ranks(stock_megatron, *STOCK_BALANCING[balancing], *load).ok().results
    assert loaded["step"] == 2
    np.testing.assert_array_equal(
        loaded["weights"], routers_in(oracles.checkpoint(tmp_path / "run", 2), "weight")
    )
    if balancer != "aux_loss":
        assert run.bias[-1].any() and np.stack(loaded["bias"]).tobytes() == run.bias[-1].tobytes()


def test_the_callback_leaves_no_patch_behind_and_refuses_a_restart_or_a_twin(tmp_path):
    save = ("--save", tmp_path, "--save-interval", 4, "--train-iters", 1)
    assert not on_ranks(stock_megatron, *save, callbacks=1).ok().results[0]["load is patched"]
    again = on_ranks(stock_megatron, *save, callbacks=1)
    assert again.codes == [1] and f"Resume it with --load {tmp_path}" in again.output
    twins = on_ranks(stock_megatron, *save, callbacks=2)
    assert twins.codes == [1] and "Two balancers would move the same biases" in twins.output


@pytest.mark.parametrize("balancer", ["id", "sign", "frozen", "aux_loss"])
def test_continued_pretraining_with_another_balancer_or_other_gains(shared, tmp_path, balancer):
    gains = ["balancer.ki=6e-6", "balancer.kd=6e-6"] if balancer == "id" else []
    start = (f"megatron.pretrained_checkpoint={shared()}", "megatron.train_iters=2")
    run, bias = nano.trained(tmp_path, f"balancer={balancer}", *gains, *start), load_run(shared()).bias[-1]
    expected = {
        "id": oracles.replay_id(run.counts, bias, 6e-6, 6e-6),
        "sign": oracles.replay_sign(run.counts, bias),
        "frozen": [bias, bias],
        "aux_loss": [bias, bias],
    }
    assert run.steps.tolist() == [1, 2]
    np.testing.assert_allclose(run.bias, expected[balancer], atol=1e-8)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["megatron.num_experts=32"], "there and [32"),
        (["megatron.num_layers=4"], "it has no decoder.layers.2"),
        (["megatron.moe_shared_expert_gate=false"], "has no place for decoder.layers."),
        (["megatron.ckpt_step=3"], "is not a whole checkpoint"),
    ],
    ids=["experts", "layers", "unused", "step"],
)
def test_a_start_that_does_not_fit_is_refused(shared, tmp_path, flags, words):
    nano.train(tmp_path, f"megatron.pretrained_checkpoint={shared()}", *flags).refused(words)


def test_a_start_that_does_not_exist_is_refused(tmp_path):
    train(tmp_path / "run", f"megatron.load={tmp_path}").refused("holds no checkpoint")


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("decoupled_lr=5e-4", "megatron.decoupled_lr: None -> 0.0005"),
        ("adam_beta1=0.5", "megatron.adam_beta1: 0.9 -> 0.5"),
        ("train_iters=2", "megatron.load is at step 2"),
        ("iterations_to_skip=4", "holds the last step"),
    ],
)
def test_a_continuation_that_megatron_would_get_wrong_is_refused(shared, tmp_path, flag, words):
    start = (f"megatron.load={shared()}", "megatron.ckpt_step=2")
    nano.train(tmp_path, *start, f"megatron.{flag}").refused(words)


def test_a_fresh_optimizer_allows_a_new_rate_and_leaving_the_mtp_module_behind(shared, tmp_path):
    start = (f"megatron.load={shared()}", "megatron.ckpt_step=2", "megatron.no_load_optim=true")
    run = nano.trained(tmp_path, *start, "megatron.lr=5e-4", "megatron.mtp_num_layers=null")
    counts = np.concatenate([load_run(shared()).counts[:2, :2], run.counts])
    np.testing.assert_allclose(run.bias, oracles.replay_id(counts, np.zeros((2, 8)))[2:], atol=1e-7)
