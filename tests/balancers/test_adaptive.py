"""`adaptive` as another trainer would drive it, on scores whose balance point is known."""

from itertools import chain, repeat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.balancers import AdaptiveBalancer, IDBalancer
from megatron_patches.balancers.adaptive import Evidence, Survey

EXPERTS, TOP_K, TOKENS = 64, 2, 2048
STILL = torch.zeros(1, EXPERTS)


def loads(balancer, batches, topk=TOP_K, gains=()):
    """`n / m` in each step: one micro-batch, and weights that the optimizer does not move."""
    state, found = balancer.init(STILL), []
    for scores_TE, gain in zip(batches, chain(gains, repeat(1)), strict=False):
        counts = (scores_TE + state.bias).topk(topk).indices.flatten().bincount(minlength=EXPERTS)[None]
        survey = Survey(*AdaptiveBalancer.survey(scores_TE, state.bias[0], topk).sum(0)[:, None])
        state = balancer.scaled(gain).update(state, counts, Evidence(survey, STILL, STILL))
        found.append(counts[0] / counts.float().mean())
    return torch.stack(found).numpy()


def maxvios(*args):
    return loads(*args).max(1) - 1


def batches(steps, width, lead=1.0, drift=0.0, seed=0):
    """Scores of this width, with experts that start `lead` widths apart and drift `drift` widths a step."""
    generator = torch.Generator().manual_seed(seed)
    start, direction = torch.randn(2, EXPERTS, generator=generator)
    for step in range(steps):
        noise = torch.randn(TOKENS, EXPERTS, generator=generator)
        yield 0.5 + width * (noise + lead * start + drift * step * direction)


def test_one_update_by_hand():
    """e = [-1.5, 0.5, 0.5, 0.5] in a unit of 0.02; the rate is 0.7, and the trend takes 0.49 / 2.6."""
    balancer, still = AdaptiveBalancer(), torch.zeros(1, 4)
    survey = Survey(torch.tensor([10.0]), torch.tensor([0.2]), torch.tensor([8.0]))
    push = torch.tensor([[0.0, 0.1, -0.1, 0.0]])  # the slope of a sigmoid at 0.8 is 0.16
    state = balancer.update(balancer.init(still), torch.tensor([[5, 1, 1, 1]]), Evidence(survey, still, push))
    expected = (0.7 + 0.49 / 2.6) * np.array([-0.03, 0.01, 0.01, 0.01]) + [0, -0.016, 0.016, 0]
    np.testing.assert_allclose(state.bias[0], expected, atol=1e-8)
    nudge = balancer.nudge(torch.tensor([[5, 1, 1, 1]]), survey, micro_batches=4)
    np.testing.assert_allclose(nudge[0], [-0.009, 0.003, 0.003, 0.003], atol=1e-8)


@given(st.floats(-4, -1), st.floats(0, 3), st.integers(0, 1000))
def test_it_balances_scores_of_any_width_without_a_gain_to_set(exponent, lead, seed):
    assert maxvios(AdaptiveBalancer(), batches(30, 10**exponent, lead, seed=seed))[-5:].mean() < 0.6


def test_a_fixed_gain_cannot_do_that():
    assert maxvios(IDBalancer(), batches(30, 1e-3))[-5:].mean() > 5


def test_the_trend_removes_the_lag_behind_a_steady_drift():
    ours, without = (
        maxvios(AdaptiveBalancer(trend=trend), batches(40, 0.005, 0, drift=0.3))[20:].mean()
        for trend in (True, False)
    )
    assert ours < 0.6 * without


@pytest.mark.parametrize("topk", [1, 8, 32])
def test_it_recovers_from_a_stretch_of_identical_tokens_that_no_bias_can_spread(topk):
    alike = [next(batches(1, 0.1))[:1].expand(16, -1)] * 300
    assert maxvios(AdaptiveBalancer(), [*alike, *batches(30, 0.1)], topk)[-5:].mean() < 0.7


@pytest.mark.parametrize("gain", [0, 0.01])
def test_a_bias_that_was_held_does_not_overshoot_when_it_is_let_go(gain):
    held, fresh = (loads(AdaptiveBalancer(), batches(n + 20, 0.02), gains=[gain] * n)[n:] for n in (30, 0))
    assert (held == 0).sum() <= 2 * (fresh == 0).sum()


def test_experts_that_took_everything_at_once_are_soon_in_use_again():
    jump = 0.35 * (torch.arange(EXPERTS) < TOP_K)
    found = loads(AdaptiveBalancer(), (scores + jump for scores in batches(50, 0.01, lead=0)))
    assert found[0].max() == EXPERTS / TOP_K and found[35:].min() > 0.3


def test_equal_scores_and_a_router_that_takes_every_expert_stay_finite():
    assert np.isfinite(maxvios(AdaptiveBalancer(), [torch.full((8, EXPERTS), 0.5)] * 50)).all()
    assert AdaptiveBalancer.survey(torch.rand(5, 2), torch.zeros(2), topk=2)[:, 1].tolist() == [0] * 5


@pytest.mark.parametrize(
    "setting", [{"gain": 1.5}, {"rate": 2}, {"calibration": 10**6}, {"unit": -1}], ids=str
)
def test_settings_out_of_range_are_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must"):
        AdaptiveBalancer(**setting)


def test_counts_alone_are_refused():
    with pytest.raises(ValueError, match="Evidence"):
        AdaptiveBalancer().update(AdaptiveBalancer().init(STILL), torch.ones(1, EXPERTS))
