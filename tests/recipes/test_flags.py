"""Which router flags result from the balancer, the user and a checkpoint."""

from pathlib import Path

import pytest
import yaml

from megatron_patches.balancers import BALANCERS
from megatron_patches.errors import UserError
from megatron_patches.megatron_args.router_flags import BIAS, COEFFICIENT, KIND, PRE_SOFTMAX, SCORES
from tests.megatron_args.test_recipe import assembled

SEQUENCE = {KIND: "seq_aux_loss", COEFFICIENT: 1e-4}
SOFTMAX = {SCORES: "softmax", PRE_SOFTMAX: True, "moe_router_topk_scaling_factor": 2.5}


def flags(balancer="id", saved=None, folder=None, **user):
    words = [f"megatron.{name}={'null' if value is None else value}" for name, value in user.items()]
    if saved is not None:
        model = {"num_moe_experts": 768, "moe_router_topk": 3, SCORES: "sigmoid"} | saved
        (checkpoint := Path(folder, "iter_0000001")).mkdir()
        (checkpoint / "run_config.yaml").write_text(yaml.safe_dump({"model": {"transformer": model}}))
        Path(folder, "latest_checkpointed_iteration.txt").write_text("1")
        words.append(f"megatron.pretrained_checkpoint={folder}")
    return assembled(f"balancer={balancer}", *words)


@pytest.mark.parametrize("balancer", [name for name, rule in BALANCERS.items() if rule.biased])
def test_every_bias_rule_takes_them_from_the_user_or_the_checkpoint(tmp_path, balancer):
    recipe = SOFTMAX | SEQUENCE
    for found in (flags(balancer, **recipe), flags(balancer, recipe, tmp_path)):
        assert (recipe | {BIAS: True}).items() <= found.items()


@pytest.mark.parametrize(
    ("balancer", "saved", "user", "expected"),
    [
        ("id", SEQUENCE, {COEFFICIENT: 0}, {KIND: "none", COEFFICIENT: 0}),
        ("id", SEQUENCE, {COEFFICIENT: 1e-3}, SEQUENCE | {COEFFICIENT: 1e-3}),
        ("id", SEQUENCE, {KIND: "seq_aux_loss"}, SEQUENCE),
        ("id", SEQUENCE, {KIND: None}, {KIND: "none"}),
        ("id", {KIND: ["global_aux_loss", "seq_aux_loss"], COEFFICIENT: [0.1, 1e-4]}, {}, SEQUENCE),
        ("id", SOFTMAX, {SCORES: "sigmoid"}, {SCORES: "sigmoid", PRE_SOFTMAX: False}),
        ("id", {SCORES: "sqrtsoftplus"}, {}, {SCORES: "sqrtsoftplus"}),
        ("id", SOFTMAX | {"num_moe_experts": None}, {}, {SCORES: "sigmoid"}),
        ("id", {KIND: "sinkhorn"}, {KIND: "none"}, {KIND: "none"}),
        ("id", None, {SCORES: "sigmoid", PRE_SOFTMAX: True}, {PRE_SOFTMAX: False}),
        ("aux_loss", {BIAS: True}, {}, {SCORES: "sigmoid", BIAS: True, KIND: "aux_loss"}),
        ("aux_loss", None, SEQUENCE, {KIND: ["aux_loss", "seq_aux_loss"], COEFFICIENT: [0.05, 1e-4]}),
        ("none", {BIAS: True}, {BIAS: False}, {BIAS: False}),
        ("quantile", {BIAS: True}, {BIAS: True, KIND: "none"}, {KIND: "quantile_balancing", BIAS: False}),
    ],
)
def test_the_user_beats_the_checkpoint_which_beats_the_default(tmp_path, balancer, saved, user, expected):
    assert expected.items() <= flags(balancer, saved, tmp_path, **user).items()


@pytest.mark.parametrize(
    ("saved", "user", "message"),
    [
        (None, {KIND: "seq_aux_loss"}, f"needs megatron.{COEFFICIENT}"),
        (None, {COEFFICIENT: 1e-4}, f"Only {KIND}=seq_aux_loss goes beside it"),
        (None, SEQUENCE | {COEFFICIENT: -1}, "not negative"),
        (None, SEQUENCE | {COEFFICIENT: [1e-4, 1e-4]}, "one value for each"),
        (None, {KIND: "[seq_aux_loss,global_aux_loss]", COEFFICIENT: [1e-4, 1e-2]}, "contradicts"),
        (None, {PRE_SOFTMAX: True}, f"needs megatron.{SCORES}=softmax"),
        (None, {BIAS: False}, "contradicts"),
        ({KIND: "sinkhorn"}, {}, "sinkhorn"),
        ({KIND: "quantile_balancing"}, {}, "micro-batch quantile"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, saved, user, message):
    with pytest.raises(UserError, match=message):
        flags("id", saved, tmp_path, **user)
