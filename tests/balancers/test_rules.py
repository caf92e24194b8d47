import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from megatron_patches.balancers import (
    BALANCERS,
    AuxLossBalancer,
    FrozenBalancer,
    IDBalancer,
    QuantileBalancer,
    RMSBalancer,
    SignBalancer,
    SMEBUBalancer,
)
from megatron_patches.balancers.drift import Drift
from tests.support.ranks import on_ranks

histories = arrays(
    np.int64, st.tuples(st.integers(1, 6), st.just(2), st.integers(2, 9)), elements=st.integers(0, 50)
)


def biases(balancer, steps):
    state = balancer.init(torch.zeros(np.shape(steps)[1:]))
    for counts in steps:
        state = balancer.update(state, torch.tensor(counts))
        yield state.bias.numpy()


def test_id_follows_the_worked_example():
    steps = [[[5, 1, 1, 1]], [[6, 1, 1, 0]], [[3, 0, 4, 1]], [[2, 0, 5, 1]]]
    expected = [
        [-0.009, 0.003, 0.003, 0.003],
        [-0.024, 0.006, 0.006, 0.012],
        [-0.02775, 0.01425, -0.00075, 0.01425],
        [-0.027, 0.021, -0.012, 0.018],
    ]
    np.testing.assert_allclose(np.concatenate(list(biases(IDBalancer(), steps))), expected, atol=1e-8)


@given(histories, st.sampled_from([0, 6e-3, 0.1]))
def test_id_equals_the_papers_equations_one_expert_at_a_time(steps, kd):
    *_, bias = biases(IDBalancer(ki=3e-3, kd=kd), steps)
    for layer, history in enumerate(steps.transpose(1, 0, 2).tolist()):
        b, previous = [0.0] * len(history[0]), [0.0] * len(history[0])
        for counts in filter(any, history):
            for j, n in enumerate(counts):
                error = (sum(counts) - n * len(counts)) / sum(counts)
                change = error - previous[j]
                b[j] += 3e-3 * error + (kd * change if previous[j] * change > 0 else 0)
                previous[j] = error
            b = [value - sum(b) / len(b) for value in b]
        np.testing.assert_allclose(bias[layer], b, atol=1e-6)


def test_id_reports_the_share_of_open_gates():
    balancer = IDBalancer()
    state = balancer.update(balancer.init(torch.zeros(1, 4)), torch.tensor([[5, 1, 1, 1]]))
    assert state.gate_share.tolist() == [0]
    assert balancer.update(state, torch.tensor([[6, 1, 1, 0]])).gate_share.tolist() == [0.5]


def test_sign_is_exact_where_float32_is_not():
    mean = 2**26
    (bias,) = biases(SignBalancer(), [[[mean + 1, mean, mean - 1]]])
    np.testing.assert_array_equal(bias, np.float32([[-1e-3, 0, 1e-3]]))


@given(histories)
def test_smebu_equals_its_equations_one_expert_at_a_time(steps):
    *_, bias = biases(SMEBUBalancer(), steps)
    for layer, history in enumerate(steps.transpose(1, 0, 2).tolist()):
        b, momentum = np.zeros((2, len(history[0])))
        for counts in filter(any, history):
            mean = sum(counts) / len(counts)
            moves = [5e-4 * math.tanh(2 * (mean - n) / mean) for n in counts]
            for j, move in enumerate(moves):
                momentum[j] = 0.5 * momentum[j] + 0.5 * (move - sum(moves) / len(moves))
                b[j] += momentum[j]
        np.testing.assert_allclose(bias[layer], b, atol=1e-8)


def test_rms_takes_a_step_as_long_as_signs_and_none_when_the_load_is_even():
    uneven, even = biases(RMSBalancer(), [[[5, 1, 1, 1]], [[2, 2, 2, 2]]])
    np.testing.assert_allclose(uneven[0], np.array([-3, 1, 1, 1]) / math.sqrt(3) * 1e-3, atol=1e-9)
    np.testing.assert_array_equal(even, uneven)


def scores_and_bias(tokens, experts):
    generator = torch.Generator().manual_seed(0)
    logits = 0.64 * torch.randn(tokens, experts, generator=generator) + 0.2 * torch.randn(
        experts, generator=generator
    )
    return logits, 0.02 * torch.randn(experts, generator=generator)


def quantile_step(balancer, scores, bias, topk, micro_batches=1):
    counts = torch.bincount((scores + bias).topk(topk).indices.flatten(), minlength=len(bias))
    histogram = sum(balancer.histogram(part, bias, topk) for part in scores.chunk(micro_batches))
    return balancer.update(balancer.init(bias[None]), counts[None], histogram[None]).bias[0]


@pytest.mark.parametrize(("experts", "topk", "bins"), [(768, 3, 1000), (64, 8, 1000), (64, 8, 20_000)])
def test_quantile_is_the_exact_quantile_to_within_a_bin(experts, topk, bins):
    logits, bias = scores_and_bias(8192, experts)
    scores = logits.sigmoid()
    cutoffs = np.sort((scores + bias).double().numpy())[:, -topk - 1 :][:, :1]
    exact = np.quantile(cutoffs - scores.double().numpy(), topk / experts, axis=0, method="inverted_cdf")
    ours = quantile_step(QuantileBalancer(bins=bins), scores, bias, topk, micro_batches=4)
    bin_width = (2 + float(bias.max() - bias.min())) / bins
    np.testing.assert_allclose(ours, exact - exact.mean(), atol=1.5 * bin_width, rtol=0)


def test_quantile_smoothing_mixes_the_old_bias_with_the_target():
    logits, bias = scores_and_bias(512, 16)
    target, smooth = (quantile_step(QuantileBalancer(rho=rho), logits.sigmoid(), bias, 2) for rho in (0, 0.9))
    torch.testing.assert_close(smooth, 0.9 * bias + 0.1 * target)


def megatrons_rules():
    from megatron.core.transformer.moe import moe_utils

    torch.distributed.init_process_group("gloo")
    logits, bias = scores_and_bias(2048, 96)
    histogram, bounds = (
        torch.zeros(96, 1000, dtype=torch.int32),
        torch.stack((bias.min() - 1, bias.max() + 1)),
    )
    _, chosen = moe_utils.topk_routing_with_score_function(
        logits, 3, score_function="sigmoid", expert_bias=bias, qb_histogram=histogram, qb_bin_bounds=bounds
    )
    counts = chosen.sum(0)
    results = {
        "counts": counts,
        "sign": moe_utils.get_updated_expert_bias(counts, bias, 1e-3, torch.distributed.group.WORLD),
        "quantile": moe_utils.get_updated_expert_bias_with_quantile(histogram, bounds, bias, 3)[0],
        "aux_loss": moe_utils.switch_load_balancing_loss_func(logits.softmax(-1), counts, 2048, 3, 96, 0.05),
    }
    return {name: value.numpy() for name, value in results.items()}


def test_the_baselines_equal_megatrons_own():
    theirs = on_ranks(megatrons_rules).ok().results[0]
    (logits, bias), counts, sign = scores_and_bias(2048, 96), torch.tensor(theirs["counts"]), SignBalancer()
    np.testing.assert_array_equal(sign.update(sign.init(bias[None]), counts[None]).bias[0], theirs["sign"])
    np.testing.assert_allclose(
        quantile_step(QuantileBalancer(), logits.sigmoid(), bias, 3), theirs["quantile"], atol=1e-6
    )
    np.testing.assert_allclose(
        AuxLossBalancer().loss(logits.softmax(-1), counts), theirs["aux_loss"], rtol=1e-6
    )


@pytest.mark.parametrize("name", BALANCERS)
def test_updates_are_pure_fp32_and_leave_a_layer_without_tokens_alone(name):
    balancer, start = BALANCERS[name](), torch.tensor([[7.001, 7.002, 0, 0]] * 2)
    counts, histogram = torch.tensor([[5, 1, 1, 1], [0, 0, 0, 0]]), torch.zeros(2, 4, 1000, dtype=torch.int32)
    histogram[0, :, 500] = 8
    state = balancer.init(start.double())
    before = [field.clone() for field in state]
    evidence = {"quantile": histogram, "adaptive": Drift(0 * start + 1, torch.tensor([0.01, 0]))}
    updated = balancer.update(state, counts, evidence.get(name))
    for old, kept, new in zip(before, state, updated, strict=True):
        assert torch.equal(old, kept) and torch.equal(old[1], new[1])
        assert new.dtype == torch.float32 and new.isfinite().all()
    assert torch.equal(updated.bias[0], start[0]) == (not balancer.gains)


@given(histories)
def test_frozen_never_moves(steps):
    assert not np.any(list(biases(FrozenBalancer(), steps)))


@pytest.mark.parametrize("gain", [-1e-3, float("nan"), float("inf")])
def test_impossible_gains_are_refused(gain):
    with pytest.raises(ValueError, match="kd must be finite and not negative"):
        IDBalancer(kd=gain)


def test_counts_that_cannot_be_right_are_refused():
    balancer = IDBalancer()
    state = balancer.init(torch.zeros(2, 4))
    with pytest.raises(ValueError, match="shape"):
        balancer.update(state, torch.ones(4))
    with pytest.raises(ValueError, match="exact counts"):
        balancer.update(state, torch.ones(2, 4).bfloat16())
    with pytest.raises(ValueError, match="histogram"):
        QuantileBalancer().update(state, torch.ones(2, 4))


def test_the_rules_import_no_megatron():
    code = "import sys, megatron_patches.balancers; sys.exit('megatron' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
