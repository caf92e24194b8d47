"""From one seed checkpoint, every layout gives one rank's counts, biases and loss."""

import numpy as np
import pytest

from megatron_patches import load_run
from tests.support import oracles
from tests.support.training import CP, EP, PP, TP, routers
from tests.training.nano import train

INTERLEAVED = (PP, "megatron.num_layers_per_virtual_pipeline_stage=1")
SHARDED = "megatron.use_distributed_optimizer=true"
OVERLAP = ("megatron.overlap_grad_reduce=true", "megatron.overlap_param_gather=true")
FULL, SELECTIVE = "megatron.recompute_granularity=full", "megatron.recompute_granularity=selective"
#: The ranks, the settings, and the balancers that `make test` covers. `make test-matrix` runs the others.
LAYOUTS = {
    "dp": (2, [], "id aux_loss"),
    "ep": (2, [EP], "id quantile"),
    "tp": (2, [TP], "id quantile adaptive"),
    "pp": (2, [PP], "id sign"),
    "interleaved": (2, INTERLEAVED, "id quantile"),
    "cp": (2, [CP], "id"),
    "tp-sliced-experts": (2, [TP, "megatron.expert_tensor_parallel_size=2"], "id"),
    "ep-stock-kernels": (2, [EP, "kernels=megatron"], "id"),
    "tp-pp": (4, [TP, PP], "id"),
    "cp-ep-dp": (4, [CP, EP, SHARDED], "quantile adaptive"),
    "interleaved-ep": (4, [*INTERLEAVED, EP, FULL], "id adaptive"),
    "pp-recompute-moe": (2, [PP, SELECTIVE, "megatron.recompute_modules=moe"], "adaptive"),
    "tp-overlap": (4, [TP, SHARDED, *OVERLAP], "adaptive"),
    "tp-cp-ep": (4, [TP, CP, EP], ""),
    "pp-cp": (4, [PP, CP], ""),
    "one-micro-batch": (1, ["megatron.micro_batch_size=8"], "id quantile"),
    "eight-micro-batches": (1, ["megatron.micro_batch_size=1"], "id"),
    "recompute-full": (1, [FULL], "id quantile"),
    "recompute-block": (
        1,
        [FULL, "megatron.recompute_method=block", "megatron.recompute_num_layers=3"],
        "id",
    ),
    "recompute-moe": (1, [SELECTIVE, "megatron.recompute_modules=moe"], "id quantile"),
    "recompute-attention": (1, [SELECTIVE, "megatron.recompute_modules=core_attn"], "id"),
    "recompute-moe-stock": (1, [SELECTIVE, "megatron.recompute_modules=moe", "kernels=megatron"], "id"),
}
DEEP = ("megatron.num_layers=4", "megatron.global_batch_size=8")
CASES = [
    pytest.param(name, balancer, marks=[] if balancer in quick.split() else pytest.mark.matrix)
    for name, (_, _, quick) in LAYOUTS.items()
    for balancer in (*oracles.BALANCERS, "adaptive")
    # These two depend on the number of micro-batches by definition.
    if not (balancer == "aux_loss" and "micro-batch" in name)
]
SHORT = (
    *DEEP,
    "megatron.save_interval=3",
    "megatron.train_iters=3",
    "megatron.eval_interval=3",
    "megatron.eval_global_batch_size=8",
)


class Biases:
    """What the routers of this rank hold at the end."""

    def on_train_end(self, context):
        self.result = {
            (router.is_mtp_layer, router.layer_number): router.expert_bias.cpu().numpy()
            for router in routers(context)
            if router.expert_bias is not None
        }


def assert_ranks_hold_the_logged_biases(outcome, run, balancer):
    rows = {place: row for row, place in enumerate(zip(run.is_mtp, run.layers, strict=True))}
    held = [(rows[place], bias) for rank in outcome.results for place, bias in rank.items()]
    assert {row for row, _ in held} == (set() if balancer in ("aux_loss", "none") else set(rows.values()))
    for row, bias in held:
        assert bias.dtype == np.float32 and bias.tobytes() == run.bias[-1, row].tobytes()


@pytest.mark.parametrize(("layout", "balancer"), CASES)
def test_a_layout_gives_the_result_of_one_rank(shared, tmp_path, layout, balancer):
    ranks, flags, _ = LAYOUTS[layout]
    common = (*SHORT, f"balancer={balancer}", f"megatron.pretrained_checkpoint={shared(*DEEP)}")
    if balancer in ("aux_loss", "none"):  # or they would keep the checkpoint's routers
        own = ("megatron.moe_router_enable_expert_bias=false", "megatron.moe_router_score_function=null")
        common = (*common, *own)
    outcome = train(tmp_path, *common, *flags, ranks=ranks, probe=Biases()).ok()
    run, one = load_run(tmp_path), load_run(shared(*common))

    assert run.router_names == ["layer 1", "layer 2", "layer 3", "layer 4", "MTP 1"]
    assert run.steps.tolist() == [1, 2, 3] and (run.counts.sum(-1) == 256 * 3).all()
    np.testing.assert_array_equal(run.counts[0], one.counts[0])
    np.testing.assert_allclose(run.lm_loss, one.lm_loss, rtol=1e-5)
    np.testing.assert_allclose(run.grad_norm, one.grad_norm, rtol=1e-3)
    np.testing.assert_allclose(run.validation["lm_loss"], one.validation["lm_loss"], rtol=1e-5)
    # Rounding may flip a tie: one assignment in a router's step, which moves its bias a little.
    flips = np.abs(run.counts - one.counts).sum(-1) // 2
    assert flips.max() <= 1
    exact = 1e-5 if balancer == "adaptive" else 0  # it also sums floats
    np.testing.assert_allclose(
        run.bias, one.bias, atol=2e-3 if flips.any() or balancer == "quantile" else exact
    )
    assert_ranks_hold_the_logged_biases(outcome, run, balancer)


@pytest.mark.parametrize("flags", [[EP, SHARDED], [TP, FULL]], ids=["ep", "tp"])
def test_totals_are_exact_in_bf16(tmp_path, flags):
    outcome = train(tmp_path, *SHORT, "megatron.bf16=true", *flags, ranks=2, probe=Biases()).ok()
    run = load_run(tmp_path)
    assert (run.counts.sum(-1) == 256 * 3).all()
    np.testing.assert_allclose(run.bias, oracles.replay_id(run.counts), atol=1e-8)
    assert_ranks_hold_the_logged_biases(outcome, run, "id")


def test_two_mtp_modules_are_counted_apart(tmp_path):
    train(tmp_path, *SHORT, "megatron.mtp_num_layers=2", PP, ranks=2).ok()
    run = load_run(tmp_path)
    assert run.router_names[-3:] == ["layer 4", "MTP 1", "MTP 2"]
    assert (run.counts.sum(-1) == 256 * 3).all() and (run.counts[:, -1] != run.counts[:, -2]).any()
