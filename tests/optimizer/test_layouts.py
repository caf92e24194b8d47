"""From one seed checkpoint, Muon moves every weight as far in any layout as on one rank."""

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from tests.optimizer.support import BF16, COMPACT, LATENT, MUON, OVERLAP, SHARDED, STEADY, above
from tests.support import oracles
from tests.support.training import CP, EP, PP, TP
from tests.training.nano import train, trained

ETP = "megatron.expert_tensor_parallel_size=2"
DISTRIBUTED, STOCK = "megatron.muon_tp_mode=distributed", "kernels=megatron"
INTERLEAVED = (PP, "megatron.num_layers_per_virtual_pipeline_stage=1")
SMALL_BUCKETS = "megatron.ddp_bucket_size=3000"
BY_PROJECTION = "megatron.muon_split_qkv_per_head=false"
COMMON = (MUON, *STEADY, "megatron.save_interval=3", "megatron.global_batch_size=8")
matrix = pytest.mark.matrix


def case(name, ranks, *layout, model=(), quick=False):
    return pytest.param(ranks, layout, model, id=name, marks=[] if quick else matrix)


def moved(folder, seed):
    """What the run has added to each of the seed's weights."""
    after, before = (oracles.saved_tensors(max(run.glob("checkpoints/iter_*"))) for run in (folder, seed))
    weights = (key for key in before if key.endswith(("weight", "A_log", "dt_bias")))
    return {key: after[key].float() - before[key].float() for key in weights if "optimizer." not in key}


def differences(folder, other, seed):
    ours, theirs = moved(folder, seed), moved(other, seed)
    errors = {key: float((ours[key] - change).norm() / change.norm()) for key, change in theirs.items()}
    assert len(errors) > 20
    print("largest difference:", max(errors.values()))
    return errors


class Gathered:
    """This rank's weights after the last step, once an overlapped gather is done."""

    def on_train_step_end(self, context):
        if context.train_state.iteration == 2:
            for chunk in context.model if context.model[0].ddp_config.overlap_param_gather else ():
                chunk.start_param_sync(force_sync=True)
            named = context.model[0].named_parameters()
            self.result = {name: weight.detach().float().cpu().numpy() for name, weight in named}


@pytest.mark.parametrize(
    ("ranks", "layout", "model"),
    [
        case("sharded", 2, SHARDED, *OVERLAP, SMALL_BUCKETS, quick=True),
        case("tp-sliced-experts", 2, TP, ETP, quick=True),
        case("dp", 2),
        case("ep", 2, EP),
        case("tp", 2, TP),
        case("pp", 2, PP, SHARDED),
        case("cp", 2, CP, SHARDED),
        case("compact", 2, SHARDED, COMPACT),
        case("compact-overlap", 2, SHARDED, COMPACT, *OVERLAP, SMALL_BUCKETS),
        case("cluster", 4, EP, SHARDED, *OVERLAP),
        case("tp-sharded", 4, TP, SHARDED, *OVERLAP),
        case("tp-distributed", 2, TP, ETP, DISTRIBUTED),
        case("tp-stock-experts", 2, TP, ETP, STOCK),
        case("tp-by-projection", 2, TP, model=(BY_PROJECTION,)),
        case("tp-cuts-heads", 2, TP, model=("megatron.num_query_groups=1",)),
        case("interleaved-ep", 4, *INTERLEAVED, EP, SHARDED, *OVERLAP, model=("megatron.num_layers=4",)),
    ],
)
def test_a_layout_gives_the_weights_of_one_rank(shared, tmp_path, ranks, layout, model):
    seed = shared(*model)  # trained with AdamW
    common = (*COMMON, *model, f"megatron.pretrained_checkpoint={seed}", "megatron.micro_batch_size=1")
    run, one = trained(tmp_path, *common, *layout, ranks=ranks), load_run(shared(*common))
    np.testing.assert_allclose(run.lm_loss, one.lm_loss, rtol=1e-5)
    np.testing.assert_allclose(run.grad_norm, one.grad_norm, rtol=1e-3)
    assert above(differences(tmp_path, shared(*common), seed), 1e-3) == {}


@matrix
@pytest.mark.parametrize("layout", [(TP, ETP), (TP, SHARDED, EP), (PP, SHARDED)], ids=["tp", "tp-ep", "pp"])
def test_latent_attention_in_a_layout_gives_the_weights_of_one_rank(tmp_path, layout):
    train(seed := tmp_path / "seed", "megatron.train_iters=1", config=LATENT).ok()
    common = (*COMMON, f"megatron.pretrained_checkpoint={seed}")
    train(tmp_path / "one", *common, config=LATENT).ok()
    train(tmp_path / "two", *common, *layout, config=LATENT, ranks=2).ok()
    assert above(differences(tmp_path / "two", tmp_path / "one", seed), 1e-3) == {}


@matrix
def test_blockwise_takes_each_ranks_slice_for_a_matrix(shared, tmp_path):
    common = (*COMMON, "megatron.train_iters=1", f"megatron.pretrained_checkpoint={shared()}")
    train(tmp_path, *common, TP, "megatron.muon_tp_mode=blockwise", "megatron.weight_decay=0", ranks=2).ok()
    key, change = next(item for item in moved(tmp_path, shared()).items() if "linear_proj.weight" in item[0])
    for half in change.chunk(2, dim=-1):  # 32 x 32
        assert float(torch.linalg.svdvals(half).median()) == pytest.approx(1e-3 * 0.2 * 32**0.5, rel=0.01), (
            key
        )


@matrix
@pytest.mark.parametrize("layout", [(), (COMPACT,), (EP,)], ids=["padded", "compact", "ep"])
def test_sharding_changes_no_step_in_bf16_and_every_rank_gets_the_weights(shared, tmp_path, layout):
    """Against the same ranks without sharding: in bf16, other layouts round their gradients differently."""
    common = (*COMMON, BF16, "megatron.clip_grad=0", f"megatron.pretrained_checkpoint={shared()}")
    plain = train(tmp_path / "plain", *common, *set(layout) - {COMPACT}, ranks=2, probe=Gathered()).ok()
    sharded = train(tmp_path / "sharded", *common, *layout, SHARDED, *OVERLAP, ranks=2, probe=Gathered()).ok()
    for ours, theirs in zip(sharded.results, plain.results, strict=True):
        assert [name for name in theirs if not np.array_equal(ours[name], theirs[name])] == []


@matrix
@pytest.mark.parametrize("layout", [(), (COMPACT,)], ids=["padded", "compact"])
def test_adaptive_looks_ahead_with_gathered_weights(shared, tmp_path, layout):
    common = (*COMMON, "balancer=adaptive", f"megatron.pretrained_checkpoint={shared()}", "megatron.lr=1e-2")
    plain = shared(*common, ranks=2)
    run = trained(tmp_path, *common, SHARDED, *OVERLAP, SMALL_BUCKETS, *layout, ranks=2)
    np.testing.assert_allclose(run.bias, load_run(plain).bias, atol=1e-5)
    assert above(differences(tmp_path, plain, shared()), 1e-3) == {}
