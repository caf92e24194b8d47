"""How the user's flags, the hardware, the balancer and the data combine."""

from pathlib import Path

import pytest

from megatron_patches.config import load_config
from megatron_patches.data.selection import Selection
from megatron_patches.errors import UserError
from megatron_patches.hardware import Hardware
from megatron_patches.megatron_args import recipe
from megatron_patches.megatron_args.flags import command_line, read_flags

CPU, GPU = Hardware(), Hardware("H100", transformer_engine=True, apex=True, fla=True)
DATA = Selection(["/data/tokens"], [], {"vocab_size": 1000, "eod_id": 1}, Path("/data/tokenizer.model"))


def assembled(*overrides, hardware=GPU):
    config = load_config("tiny", overrides)
    user = read_flags(config.megatron)
    del user["gdn_kernel_backend"]  # tiny's own choice would hide the default
    flags = recipe.assemble(config, user, hardware, DATA)
    assert command_line(flags)  # fails on a name that Megatron lacks
    return flags


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"bf16": True, "gdn_kernel_backend": "fla", "padded_vocab_size": 1024, "wandb_project": None}),
        (["megatron.use_checkpoint_opt_param_scheduler=true"], {"override_opt_param_scheduler": False}),
        (["megatron.make_vocab_size_divisible_by=300"], {"padded_vocab_size": 1200}),
        (["megatron.fp16=true"], {"bf16": False, "fp16": True}),
        (["megatron.bf16=false"], {"bf16": False, "gdn_kernel_backend": "torch"}),
        (["megatron.tensor_model_parallel_size=2"], {"sequence_parallel": True, "padded_vocab_size": 1024}),
        (["megatron.vocab_size=2000"], {"vocab_size": 1000, "padded_vocab_size": 2048}),
        (
            ["megatron.save_interval=5", "megatron.seq_length=64"],
            {"save_interval": 5, "max_position_embeddings": 64},
        ),
        (["wandb.project=moe", "run.dir=a/b#1"], {"wandb_project": "moe", "wandb_exp_name": "b_1"}),
        (
            ["balancer=aux_loss"],
            {"moe_router_score_function": "softmax", "moe_router_enable_expert_bias": False},
        ),
        (
            ["megatron.moe_aux_loss_coeff=0"],
            {"moe_router_score_function": "sigmoid", "moe_aux_loss_coeff": 0},
        ),
    ],
)
def test_defaults_follow_from_other_settings(overrides, expected):
    flags = assembled(*overrides)
    assert {name: flags.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["megatron.moe_router_load_balancing_type=aux_loss"], "aux_loss contradicts balancer 'id'"),
        (["megatron.moe_aux_loss_coeff=1e-2"], "contradicts balancer 'id'"),
        (["balancer=none", "megatron.moe_router_enable_expert_bias=true"], "contradicts balancer 'none'"),
        (["balancer=sign", "megatron.moe_router_bias_update_rate=1e-2"], "use balancer.rate"),
        (["megatron.save=elsewhere"], "use run.dir"),
        (["megatron.wandb_project=moe"], "use wandb.project"),
        (["megatron.sft=true"], "idbal wrap"),
        (["megatron.multi_latent_attention=true"], "architecture=megatron"),
        (["megatron.tokenizer_type=NullTokenizer"], "does not fit the data"),
        (["megatron.padded_vocab_size=896"], "does not fit the model"),
        (["megatron.vocab_size=999"], "does not fit the model"),
    ],
)
def test_contradictions_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        assembled(*overrides, hardware=CPU)
