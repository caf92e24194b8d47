"""Megatron's router and ours, with softmax scores, groups and a bias, against a float64 reference."""

import itertools

import numpy as np
import pytest
import torch

from megatron_patches.balancers import IDBalancer, QuantileBalancer
from megatron_patches.kernels.scores import choice_scores
from tests.support import oracles
from tests.support.ranks import on_ranks

EXPERTS, TOPK, HIDDEN = 24, 4, 16
FORMS = {
    "top-K, then softmax": {"moe_router_score_function": "softmax"},
    "softmax, then top-K": {"moe_router_score_function": "softmax", "moe_router_pre_softmax": True},
    "sigmoid": {"moe_router_score_function": "sigmoid"},
}
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk_scaling_factor": 2.5}


def reference(logits_TE, bias_E, form, grouped):
    """Dense weights [T, E]."""
    if form == "sigmoid":
        scores_TE = logits_TE.sigmoid()
        keys_TE = scores_TE + bias_E
    else:
        scores_TE, keys_TE = logits_TE.softmax(-1), logits_TE + 4 * bias_E
        keys_TE = keys_TE.softmax(-1) if form == "softmax, then top-K" else keys_TE
    chosen_TE = torch.zeros_like(logits_TE)
    for chosen, keys in zip(chosen_TE, keys_TE.tolist(), strict=True):
        groups = np.split(np.arange(EXPERTS), 4)
        groups.sort(key=lambda group: -sum(sorted(keys[each] for each in group)[-2:]))
        chosen[sorted(np.concatenate(groups[: 2 if grouped else 4]), key=keys.__getitem__)[-TOPK:]] = 1
    weights_TE = scores_TE * chosen_TE
    if form != "softmax, then top-K":
        weights_TE = weights_TE / weights_TE.sum(-1, keepdim=True)
    return weights_TE * (2.5 if grouped else 1)


def compare_routers():
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.router import TopKRouter

    from megatron_patches.compat.softmax_bias import allow_softmax_bias_in_config
    from megatron_patches.hardware import Hardware
    from megatron_patches.integrations.megatron_routers import MegatronRouterCounter
    from megatron_patches.model.router import IndexRouter
    from megatron_patches.train.adapt import adapt_megatron

    adapt_megatron(Hardware())
    allow_softmax_bias_in_config()
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    x, weight = torch.randn(32, 2, HIDDEN), torch.randn(EXPERTS, HIDDEN) / 4
    upstream, bias = torch.randn(64, EXPERTS), torch.randn(EXPERTS) / 8

    def run(kind, settings, bias):
        sizes = {"num_layers": 1, "hidden_size": HIDDEN, "num_attention_heads": 1, "num_moe_experts": EXPERTS}
        settings = settings | {"moe_router_topk": TOPK, "moe_router_load_balancing_type": "none"}
        settings |= {"add_bias_linear": False, "moe_router_enable_expert_bias": bias is not None}
        router = kind(TransformerConfig(**sizes, **settings), ProcessGroupCollection.use_mpu_process_groups())
        router.load_state_dict({"weight": weight} | ({} if bias is None else {"expert_bias": bias}))
        weights, chosen = router(inputs := x.clone().requires_grad_())
        if kind is IndexRouter:
            assert router.is_plain == ("moe_router_pre_softmax" not in settings)
            if not router.groups and bias is not None:
                keys = MegatronRouterCounter.scores(torch.nn.ModuleDict({"router": router}), x) + bias
                assert torch.equal(keys.topk(TOPK).indices, chosen)
            weights = torch.zeros(64, EXPERTS).scatter(1, chosen, weights)
        return weights, *torch.autograd.grad(weights, (inputs, router.weight), upstream)

    for (form, settings), grouped in itertools.product(FORMS.items(), (False, True)):
        settings = settings | (GROUPS if grouped else {})
        leaves = [each.double().requires_grad_() for each in (x, weight)]
        weights = reference(leaves[0].flatten(0, 1) @ leaves[1].T, bias.double(), form, grouped)
        expected = weights, *torch.autograd.grad(weights, leaves, upstream.double())
        for kind in (TopKRouter, IndexRouter):
            torch.testing.assert_close(
                run(kind, settings, bias), expected, check_dtype=False, atol=2e-5, rtol=0
            )
            own = run(kind, settings, None)
            torch.testing.assert_close(run(kind, settings, 0 * bias), own, atol=0, rtol=0)
            assert not torch.equal(own[0] > 0, weights > 0)


def test_both_routers_follow_the_formula_and_a_zero_bias_changes_no_bit():
    on_ranks(compare_routers).ok()


def settle(rule, experts, topk, spread, steps):
    """Each step's MaxVio and the last bias, on fixed tokens whose experts differ in their mean logit."""
    torch.manual_seed(0)
    logits_TE = spread * (torch.randn(32 * max(experts, 64), experts) + 0.5 * torch.randn(experts))
    scores_TE, state, maxvio = choice_scores(logits_TE, "softmax"), rule.init(torch.zeros(1, experts)), []
    for _ in range(steps):
        counts_E = (scores_TE + state.bias).topk(topk).indices.flatten().bincount(minlength=experts)
        maxvio.append(float(counts_E.max() / counts_E.double().mean() - 1))
        sums = rule.histogram(scores_TE, state.bias[0], topk)[None] if rule.statistics() else None
        state = rule.update(state, counts_E[None], sums)
    return maxvio, state.bias[0], scores_TE


@pytest.mark.parametrize("spread", [0.1, 1.0])
@pytest.mark.parametrize(
    ("experts", "topk"), [(8, 2), (64, 6), pytest.param(768, 3, marks=pytest.mark.matrix)]
)
def test_ids_default_gains_settle_under_softmax(experts, topk, spread):
    maxvio = settle(IDBalancer(), experts, topk, spread, steps=150)[0]
    assert max(maxvio[-10:]) < 0.1 < maxvio[0] / 5


@pytest.mark.parametrize("spread", [1.0, 10.0])
def test_quantile_finds_the_bias_of_logits_that_are_wider_than_its_histogram(spread):
    maxvio, bias_E, scores_TE = settle(QuantileBalancer(), 16, 2, spread, steps=12)
    assert maxvio[-1] < 0.05 and (bias_E.abs().max() > 1) == (spread == 10)
    exact_E = oracles.exact_quantile(scores_TE.double().numpy(), bias_E.double().numpy(), 2)
    np.testing.assert_allclose(bias_E, exact_E, atol=0.01 * spread)
