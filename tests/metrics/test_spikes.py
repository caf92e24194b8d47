"""The spike alarm on made-up curves, whose spikes are known."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.metrics.spikes import Spikes

STEPS = np.arange(1, 701)


def healthy(seed, noise):
    """A loss that falls from 12, and a gradient norm that triples in its warm-up and then falls."""
    random = np.random.default_rng(seed)
    records = np.zeros(700, [("step", int), ("skipped", bool), ("lm_loss", float), ("grad_norm", float)])
    records["step"] = STEPS
    records["lm_loss"] = (2 + 10 / (1 + STEPS / 30)) * np.exp(random.normal(0, noise, 700))
    warm_up = np.interp(STEPS, [1, 40, 700], [1, 2.5, 0.3])
    records["grad_norm"] = warm_up * np.exp(random.normal(0, 2 * noise, 700))
    return records


def alarms(records, resumed_after=0):
    spikes = Spikes()
    spikes.start(records[:resumed_after])
    return [(alarm.kind, alarm.step) for record in records[resumed_after:] for alarm in spikes.check(record)]


@given(st.integers(0, 1000), st.sampled_from([0, 0.003, 0.03]))
def test_a_healthy_run_is_quiet(seed, noise):
    assert alarms(healthy(seed, noise)) == []


@given(st.integers(0, 1000), st.integers(100, 600), st.integers(0, 99))
def test_a_spike_is_reported_once_at_its_first_step_also_after_a_resume(seed, step, resumed):
    records = healthy(seed, 0.01)
    records["lm_loss"][step - 1 : step + 30] *= 1.4
    records["grad_norm"][step + 1] *= 10
    expected = [("loss spike", step), ("gradient norm spike", step + 2)]
    assert alarms(records) == alarms(records, step - 1 - resumed) == expected
    assert alarms(records, step + 5) == []


def test_a_slow_divergence_and_a_second_spike_are_reported():
    records = healthy(0, 0.003)
    records["lm_loss"][299] *= 1.2
    records["lm_loss"][500:] *= np.linspace(1, 1.5, 200)
    (first, second) = alarms(records)
    assert first == ("loss spike", 300) and 540 < second[1] < 580


def test_steps_that_were_not_applied_or_have_no_loss_are_passed_over():
    records = healthy(0, 0.01)
    records["grad_norm"][100], records["skipped"][100] = 1e4, True
    records["lm_loss"][::2], records["grad_norm"][200] = np.nan, np.inf
    assert alarms(records) == []
