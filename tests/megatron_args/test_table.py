"""The table names each of Megatron's flags once, and `train` and `plan` act on it."""

import argparse
import ast
import collections
import dataclasses
import re
from pathlib import Path

import pytest

from megatron_patches.config import load_config
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import table
from tests.plan.planning import plan
from tests.support.corpus import STOCK
from tests.support.ranks import on_ranks
from tests.training.nano import NANO, train


def megatrons_names():
    """Its flags, the arguments that its training code assigns, and the options of its model's config."""
    import megatron.training
    from megatron.core.transformer import TransformerConfig
    from megatron.training.arguments import add_megatron_arguments
    from megatron.training.models.gpt import GPTModelConfig

    flags = vars(add_megatron_arguments(argparse.ArgumentParser()).parse_args([]))
    assigned = {
        node.attr
        for file in Path(megatron.training.__file__).parent.rglob("*.py")
        if re.search(r"\bargs\.\w+ = ", file.read_text())
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if getattr(node.value, "id", None) == "args" and not node.attr.startswith("_")
    }
    fields = [field for config in (TransformerConfig, GPTModelConfig) for field in dataclasses.fields(config)]
    options = {field.name for field in fields if not field.name.startswith("_")}
    return set(flags), assigned, options, {field.name for field in fields if "Callable" in str(field.type)}


def test_every_flag_is_in_the_table_and_nothing_else():
    ((flags, assigned, options, hooks),) = on_ranks(megatrons_names).ok().results
    rows = table.entries()
    assert {name for name, row in rows.items() if not row.derived} == flags and len(flags) > 900
    derived = {name for name, row in rows.items() if row.derived}
    assert derived <= assigned | options
    assert not (assigned | (options - hooks - {"transformer", "timers"})) - rows.keys()


def test_the_table_is_well_formed():
    groups = table.read_yaml("table.yaml")
    counts = collections.Counter(
        word.partition("=")[0] for group in groups for word in group["flags"].split()
    )
    assert [name for name, count in counts.items() if count > 1] == []
    allowed = {
        "role": {"model", "mtp", "training", "execution", "operation"},
        "resume": {"fixed", "free", "balancer"},
        "library": {None, "transformer_engine", "any"},
        "stock": {None, "router", "dispatcher", "experts", "loss", "attention", "all"},
        "export": {None, "refuse", "family"},
        "optimizer": {None, "kind", "settings", "rate", "order"},
    }
    for group in groups:
        assert all(group.get(column) in values for column, values in allowed.items()), group
        assert {need.split("=")[0].rstrip("!") for need in group.get("needs", ())} <= {
            *counts,
            "architecture",
        }
    history = {part: text.split() for part, text in table.read_yaml("history.yaml").items()}
    assert set(history.pop("recorded")) <= set(table.names(resume="free"))
    assert {name for names in history.values() for name in names} <= set(table.names(resume="fixed"))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("rampup_batch_size=[2,2,8]", "step_batch_size_schedule"),
        ("grpo_kl_beta=0.1", "reinforcement learning"),
        ("img_h=32", "vision"),
        ("mask_prob=0.3", "BERT"),
        ("inference_max_requests=2", "inference"),
        ("mamba_state_dim=8", "idbal wrap"),
        ("openai_gelu=true", "unused"),
        ("fp8_format=hybrid", "needs Transformer Engine"),
        ("attention_backend=flash", "needs Transformer Engine"),
        ("experimental_attention_variant=gdn2", "architecture=megatron"),
        ("dataloader_type=external", "idbal wrap"),
        ("attn_logit_softcapping=5 context_parallel_size=2", "under context parallelism"),
        ("mask_prob=0.15 attention_backend=auto flash_decode=false moe_router_aux_loss_fusion=false", None),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_unless_at_its_default(setting, words):
    from megatron_patches.megatron_args.flags import read_flags
    from megatron_patches.megatron_args.support import refuse_flags

    user = read_flags(load_config(NANO, [f"megatron.{word}" for word in setting.split()]).megatron)
    if words is None:
        return refuse_flags("qwen3-next", user, has_transformer_engine=False)
    with pytest.raises(UserError, match=f"megatron.{setting[:3]}.*{words}"):
        refuse_flags("qwen3-next", user, has_transformer_engine=False)


def test_train_and_plan_refuse_before_anything_is_written(tmp_path):
    train(tmp_path / "run", "megatron.grpo_group_size=4").refused("megatron.grpo_group_size is for")
    assert not (tmp_path / "run").exists()
    assert "megatron.grpo_group_size is for" in plan(NANO, "megatron.grpo_group_size=4", gpus=1)


def test_what_would_surprise_is_said_at_the_start(tmp_path):
    flags = (
        *STOCK,
        "megatron.swiglu=false",
        "megatron.hidden_dropout=null",
        "megatron.sgd_momentum=0.5",
        "megatron.train_iters=1",
    )
    for text in (train(tmp_path, *flags).ok().output, plan(NANO, *flags, gpus=1)["text"]):
        assert (
            "kernels=auto keeps Megatron's experts, because of swiglu=False" in text and "'s loss" not in text
        )
        assert "hidden_dropout is Megatron's default, 0.1" in text and "attention_dropout" not in text
        assert "No effect without optimizer=sgd: megatron.sgd_momentum" in text
