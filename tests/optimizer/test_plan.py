"""`idbal plan` under Muon: its estimate against real runs, the Small experiment, and the refusals."""

import pytest

from megatron_patches.errors import UserError
from megatron_patches.megatron_args import flags, layout, table
from tests.optimizer.support import BF16, COMPACT, LATENT, MUON, OVERLAP, SHARDED
from tests.optimizer.test_update import OTHERS
from tests.plan.planning import plan
from tests.plan.test_plan import ONE_STEP, WIDE
from tests.support import oracles
from tests.support.training import EP, MICRO, PP, TP, train

matrix = pytest.mark.matrix


class Held:
    """The bytes that Megatron has really allocated on this rank, padding included."""

    def on_train_step_end(self, context):
        storages = {"weights": {}, "gradients": {}}
        for weight in context.model[0].parameters():
            for part, tensor in (("weights", weight), ("gradients", weight.main_grad)):
                storages[part][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        self.result = {part: sum(sizes.values()) for part, sizes in storages.items()} | {"optimizer": 0}
        for wrapper in context.optimizer.chained_optimizers:
            for master, state in wrapper.optimizer.state.items():
                self.result["optimizer"] += sum(x.nbytes for x in (master, *state.values()) if x.dim())


@pytest.mark.parametrize(
    ("config", "settings", "ranks"),
    [
        (MICRO, (SHARDED, *OVERLAP, "megatron.ddp_bucket_size=100000"), 2),
        pytest.param(MICRO, (), 1, marks=matrix),
        pytest.param(MICRO, (SHARDED, EP, "megatron.micro_batch_size=1"), 4, marks=matrix),
        pytest.param(MICRO, (SHARDED, COMPACT), 2, marks=matrix),
        pytest.param(MICRO, (SHARDED, TP, PP, "kernels=megatron"), 4, marks=matrix),
        pytest.param(LATENT, (SHARDED, "megatron.num_experts=16"), 2, marks=matrix),
    ],
    ids=["buckets", "one rank", "experts", "compact", "tensor and pipeline", "latent"],
)
def test_state_and_checkpoint_match_a_real_run(config, settings, ranks, tmp_path):
    settings = (MUON, *WIDE, *ONE_STEP, "megatron.muon_fp32_matmul_prec=high", *settings)
    made = plan(config, *settings, gpus=ranks)
    held = train(tmp_path, *settings, config=config, ranks=ranks, probe=Held()).ok().results
    on_stage = ranks // len(made["stages"])
    held = held[made["memory"]["stage"] * on_stage :][:on_stage]
    fullest = {part: max(rank[part] for rank in held) for part in held[0]}
    assert {part: made["memory"][part] for part in fullest} == pytest.approx(fullest, rel=0.01)
    saved = sum(tensor.nbytes for tensor in oracles.saved_tensors(oracles.checkpoint(tmp_path, 1)).values())
    assert made["checkpoint"] == pytest.approx(saved, rel=0.01)


def test_the_small_experiment_fits_on_64_gpus_by_the_recipe():
    made = plan("muon")
    assert "fits on 64" in made["text"] and "keeps Megatron's" not in made["text"]
    assert set(made["flags"]) >= {
        *("--optimizer=muon", "--muon-momentum=0.95", "--muon-nesterov", "--muon-num-ns-steps=8"),
        *("--muon-coefficient-type=polar_express", "--muon-extra-scale-factor=0.2", "--clip-grad=0.5"),
        *("--muon-split-qkv-per-head", "--moe-router-skip-muon", "--muon-fp32-matmul-prec=medium"),
    }


@matrix
def test_padding_that_outgrows_the_gpus_is_refused_with_the_compact_layout_as_advice():
    refusal = plan("muon", gpus=512)
    assert "will not fit" in refusal and refusal.endswith(f"on 512 GPUs: {COMPACT}")


REFUSED = {
    "muon_tp_mode": "layer_sharded",
    "muon_ns_batch_size": 8,
    "muon_concurrent_groups": False,
    "muon_use_syrk": True,
    "muon_fp32_matmul_prec": "low",
    "muon_scalar_optimizer": "lion",
    "muon_coefficient_type": "custom",
    "muon_num_ns_steps": 0,
    "muon_momentum": 1.0,
    "muon_extra_scale_factor": 0.0,
    "optimizer": "dist_muon",
    "fp16": True,
    "use_mup": True,
    "num_distributed_optimizer_instances": 2,
    "moe_mlp_glu_interleave_size": 8,
}
SIZES = dict.fromkeys(
    ("num_layers", "num_attention_heads", "seq_length", "micro_batch_size", "train_iters"), 2
)
SIZES |= {"hidden_size": 8, "num_experts": 4, "lr": 1e-3, "optimizer": "muon"}


@pytest.mark.parametrize("name", REFUSED)
def test_what_muon_cannot_honour_is_refused_by_name(name):
    layout.check_values(flags.read_flags(SIZES))
    with pytest.raises(UserError, match=f"megatron.{name}"):
        layout.check_values(flags.read_flags(SIZES | {name: REFUSED[name]}))


def test_soap_is_refused_as_it_would_fail_at_the_first_save():
    with pytest.raises(UserError, match=r"cannot save .*optimizer=soap"):
        layout.check_values(flags.read_flags(SIZES | {"optimizer": "soap"}))


def test_every_flag_of_muon_is_tested_as_honoured_or_as_refused():
    splits = {"muon_split_qkv", "muon_split_mla_qkv"}  # in test_update.py too
    assert {name for name in table.entries() if "muon" in name} <= {*REFUSED, *OTHERS, *splits}


@matrix
def test_a_refusal_comes_before_the_run_folder(tmp_path):
    refusal = plan(MICRO, MUON, BF16, "megatron.muon_use_syrk=true", gpus=1)
    train(tmp_path / "run", MUON, "megatron.muon_use_syrk=true").refused(refusal)
    assert not (tmp_path / "run").exists()
