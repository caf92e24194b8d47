"""`adaptive` as another trainer would drive it, on scores whose balance point is known."""

from itertools import chain, pairwise, repeat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.balancers import AdaptiveBalancer, IDBalancer
from megatron_patches.balancers.drift import Drift, measure_drift
from tests.support import oracles

EXPERTS, TOP_K, TOKENS, PROBE = 64, 2, 2048, 256
STILL = torch.zeros(1, EXPERTS)


def loads(balancer, batches, topk=TOP_K, gains=(), looks=None):
    """`n / m` in each step. A batch is its scores before and after the optimizer."""
    state, found = balancer.init(STILL), []
    for (before_TE, after_TE), gain in zip(batches, chain(gains, repeat(1)), strict=False):
        counts = (before_TE + state.bias).topk(topk).indices.flatten().bincount(minlength=EXPERTS)[None]
        drift = None
        if isinstance(balancer, AdaptiveBalancer) and balancer.is_due(state):
            drift = measure_drift([before_TE[:PROBE]], [after_TE[:PROBE]], state.bias, topk)
        if looks is not None:
            looks.append(drift is not None)
        state = balancer.scaled(gain).update(state, counts, drift)
        found.append(counts[0] / counts.float().mean())
    return torch.stack(found).numpy()


def maxvios(*args, **kwargs):
    return loads(*args, **kwargs).max(1) - 1


def batches(steps, width, lead=1.0, drift=0.0, momentum=0.9, seed=0):
    """Scores of this width, with experts that start `lead` widths apart and move `drift` widths a step."""
    generator = torch.Generator().manual_seed(seed)
    place, speed = torch.randn(2, EXPERTS, generator=generator)
    places = [lead * place]
    for _ in range(steps):
        speed = momentum * speed + (1 - momentum**2) ** 0.5 * torch.randn(EXPERTS, generator=generator)
        places.append(places[-1] + drift * speed)
    for old, new in pairwise(places):
        noise = torch.randn(TOKENS, EXPERTS, generator=generator)
        yield 0.5 + width * (noise + old), 0.5 + width * (noise + new)


def test_two_updates_by_hand():
    """e = [-1.5, 0.5, 0.5, 0.5] in a unit of 0.02. The rate is 0.7, and 0.7 / e after the opposite error."""
    balancer, move = AdaptiveBalancer(), np.array([0, -0.016, 0.016, 0], np.float32)
    drift = Drift(torch.from_numpy(move[None]) + 1, torch.tensor([0.02]))
    state = balancer.update(balancer.init(torch.zeros(1, 4)), torch.tensor([[5, 1, 1, 1]]), drift)
    first = 0.7 * np.array([-0.03, 0.01, 0.01, 0.01]) + move
    np.testing.assert_allclose(state.bias[0], first, atol=2e-7)
    state = balancer.update(state, torch.tensor([[1, 5, 5, 5]]))
    second = 0.85 * move + 0.7 / np.e * np.array([0.015, -0.005, -0.005, -0.005])
    np.testing.assert_allclose(state.bias[0], first + second, atol=2e-7)


@given(st.integers(1, 12), st.floats(-3, -1), st.integers(0, 1000))
def test_the_drift_is_that_of_a_float64_oracle(topk, exponent, seed):
    generator = torch.Generator().manual_seed(seed)
    before, change = 10**exponent * torch.randn(2, 100, EXPERTS, generator=generator)
    bias, after = before[:1] / 2, before + change / 4 + change[0]
    move, unit = oracles.drift(*(x.double().numpy() for x in (before, after, bias[0])), topk)
    drift = measure_drift([before], [after], bias, topk)
    np.testing.assert_allclose(drift.unit[0], unit, rtol=1e-4)
    np.testing.assert_allclose(drift.move[0], move, atol=1e-3 * unit)


def test_the_drift_of_a_router_that_sharpens_is_not_its_mean_move():
    """Half of the experts double their spread, so they win more tokens at the same mean score."""
    before = 0.01 * torch.randn(20_000, EXPERTS, generator=torch.Generator().manual_seed(0))
    after = before * (1 + (torch.arange(EXPERTS) % 2))
    move = measure_drift([before[:1024]], [after[:1024]], STILL, TOP_K).move
    shares = [((after + d).topk(TOP_K).indices % 2).float().mean() for d in (0, move)]
    assert shares[0] > 0.95 and abs(shares[1] - 0.5) < 0.1


def test_a_layer_without_tokens_has_no_drift_and_keeps_its_unit():
    drift = measure_drift([STILL[:0]], [STILL[:0]], STILL, TOP_K)
    assert not drift.move.any() and not drift.unit.any()
    state = AdaptiveBalancer().init(STILL)._replace(unit=torch.tensor([0.5]))
    assert AdaptiveBalancer().update(state, STILL + 1, drift).unit == 0.5


@given(st.floats(-4, -1), st.floats(0, 3), st.integers(0, 1000))
def test_it_balances_scores_of_any_width_without_a_gain_to_set(exponent, lead, seed):
    assert maxvios(AdaptiveBalancer(), batches(30, 10**exponent, lead, seed=seed))[-5:].mean() < 0.6


def test_a_fixed_gain_cannot_do_that():
    assert maxvios(IDBalancer(), batches(30, 1e-3))[-5:].mean() > 5


def test_the_look_ahead_holds_scores_that_move_by_their_width_in_each_step():
    ours, without = (
        maxvios(AdaptiveBalancer(look_ahead=on), batches(30, 0.005, 0, drift=1)).max() for on in (True, False)
    )
    assert ours < 1 and without > 10


def test_the_trend_stands_in_between_looks():
    ours, without = (
        maxvios(AdaptiveBalancer(trend=on, threshold=2), batches(60, 0.005, 0, drift=0.2)).mean()
        for on in (True, False)
    )
    assert ours < 0.8 * without


@pytest.mark.parametrize(("drift", "most"), [(0, 0.03), (0.1, 0.2)])
def test_a_long_run_looks_in_few_steps(drift, most):
    looks = []
    loads(AdaptiveBalancer(), batches(800, 0.005, 0, drift=drift), looks=looks)
    assert looks[0] and np.mean(looks[-300:]) < most


@pytest.mark.parametrize("topk", [1, 8, 32])
def test_it_recovers_from_a_stretch_of_identical_tokens_that_no_bias_can_spread(topk):
    alike = [[next(batches(1, 0.1))[0][:1].expand(16, -1)] * 2] * 300
    assert maxvios(AdaptiveBalancer(), [*alike, *batches(30, 0.1)], topk)[-5:].mean() < 0.7


@pytest.mark.parametrize("gain", [0, 0.01])
def test_a_bias_that_was_held_does_not_overshoot_when_it_is_let_go(gain):
    held, fresh = (loads(AdaptiveBalancer(), batches(n + 20, 0.02), gains=[gain] * n)[n:] for n in (30, 0))
    assert (held == 0).sum() <= 2 * (fresh == 0).sum()


def test_experts_that_took_everything_at_once_are_soon_in_use_again():
    jump = 0.35 * (torch.arange(EXPERTS) < TOP_K)
    found = loads(AdaptiveBalancer(), ([scores + jump] * 2 for scores, _ in batches(50, 0.01, lead=0)))
    assert found[0].max() == EXPERTS / TOP_K and found[35:].min() > 0.3


def test_equal_scores_and_a_router_that_takes_every_expert_stay_finite():
    assert np.isfinite(maxvios(AdaptiveBalancer(), [[torch.full((8, EXPERTS), 0.5)] * 2] * 50)).all()
    drift = measure_drift([torch.rand(5, 2)], [torch.rand(5, 2)], torch.zeros(1, 2), topk=2)
    assert drift.move.isfinite().all() and drift.unit == pytest.approx(1e-6)


@pytest.mark.parametrize(
    "setting", [{"gain": 1.5}, {"rate": 2}, {"calibration": 10**6}, {"threshold": -1}], ids=str
)
def test_settings_out_of_range_are_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must"):
        AdaptiveBalancer(**setting)
