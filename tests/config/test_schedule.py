import numpy as np
import pytest

from megatron_patches.config import load_config
from megatron_patches.errors import UserError
from tests.support.training import trained

SCHEDULE = "balancer.schedule=[{step: 3, scale: 1e-3}, {step: 5, scale: 2}, {step: 7, scale: 0}]"
SETTINGS = (SCHEDULE, "megatron.train_iters=8")
SCALES = (1, 1, 1e-3, 1e-3, 2, 2, 0, 0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("schedule"), *SETTINGS)


def test_each_update_uses_the_gains_of_its_step(unbroken):
    bias = before = np.zeros(unbroken.bias.shape[1:])
    for scale, counts, actual in zip(SCALES, unbroken.counts, unbroken.bias, strict=True):
        error = 1 - counts / counts.mean(-1, keepdims=True)
        bias = bias + 6e-3 * scale * (error + (before * (error - before) > 0) * (error - before))
        bias, before = bias - bias.mean(-1, keepdims=True), error
        np.testing.assert_allclose(actual, bias, rtol=0, atol=3e-8)


def test_a_resumed_run_keeps_its_schedule_and_every_signal_exactly(unbroken, tmp_path):
    assert trained(tmp_path, *SETTINGS, "megatron.exit_interval=3").steps[-1] == 3
    resumed = trained(tmp_path, *SETTINGS)
    np.testing.assert_array_equal(resumed.bias, unbroken.bias)
    for signal in set(unbroken.records.dtype.names) - {"step_seconds", "look_ahead_seconds"}:
        np.testing.assert_array_equal(resumed.records[signal], unbroken.records[signal], signal)


@pytest.mark.parametrize(
    ("balancer", "gain", "values"), [("sign", "rate", (1e-3, 1e-6)), ("quantile", "rho", (0, 0.999))]
)
def test_other_balancers_have_a_gain_too(balancer, gain, values):
    config = load_config("tiny", [f"balancer={balancer}", SCHEDULE])
    assert [getattr(config.balancer_at(step), gain) for step in (2, 3)] == pytest.approx(values)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["balancer=aux_loss", SCHEDULE], "no gains"),
        (["balancer.schedule=[{step: 3, scale: 1}, {step: 3, scale: 2}]"], "rising order"),
        (["balancer.schedule=[{step: 3, scale: -1}]"], "scale"),
        (["balancer.schedule=[{step: 3, scale: .nan}]"], "scale"),
        (["balancer.schedule=[{step: 3}]"], "scale"),
    ],
)
def test_an_impossible_schedule_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", overrides)
