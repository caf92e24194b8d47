import re

import numpy as np
import pytest
import torch

from megatron_patches.balancers import IDBalancer
from megatron_patches.metrics.alarms import Alarms
from megatron_patches.metrics.signals import Monitor
from megatron_patches.tallies import TALLIES
from tests.support.training import train

LOWER_GAINS = "The bias overshoots. Lower balancer.ki and balancer.kd."
#: Top-3 of 128, with 24 tokens for each expert in a step.
SPARSE = (
    *("megatron.num_experts=128", "megatron.micro_batch_size=32", "megatron.global_batch_size=32"),
    *("megatron.eval_iters=0", "run.window=10"),
)


def alarms_of(folder, steps, *overrides):
    """Each kind's first step and the rest of its line, from the console of a real run."""
    output = train(folder, *SPARSE, f"megatron.train_iters={steps}", *overrides).ok().output
    found = re.findall(r"^ALARM (.*) in (?:layer|MTP) \d(?: and \d more)? at step (\d+): (.*)", output, re.M)
    assert len(found) == output.count("ALARM") == len({kind for kind, *_ in found}), output
    return {kind: (int(step), text) for kind, step, text in found}


def test_gains_ten_times_too_large_are_reported_at_once(tmp_path):
    alarms = alarms_of(tmp_path, 10, "balancer.ki=6e-2", "balancer.kd=6e-2")
    assert "oscillation" in alarms and all(text.endswith(LOWER_GAINS) for _, text in alarms.values())


def test_a_bias_that_swamps_the_scores_is_reported(tmp_path):
    alarms = alarms_of(tmp_path, 14, "balancer.ki=0.6", "balancer.kd=0.6")
    assert "swamped scores" in alarms and all(text.endswith(LOWER_GAINS) for _, text in alarms.values())


def test_a_rule_that_lags_collapses_and_starves_experts(tmp_path):
    alarms = alarms_of(tmp_path, 22, "balancer=sign", "megatron.lr=3e-2")
    assert alarms.keys() == {"collapse", "dead experts"}
    assert all(text.endswith("Raise balancer.rate, or use balancer=id.") for _, text in alarms.values())


@pytest.mark.parametrize(
    "settings", [["balancer=id"], ["balancer=quantile"], ["megatron.num_experts=8"]], ids=lambda s: s[0]
)
def test_a_healthy_run_is_quiet(tmp_path, settings):
    assert alarms_of(tmp_path, 25, "megatron.lr_warmup_iters=20", *settings) == {}


class Watched:
    """Feeds one router's counts and biases through the real signals to the alarms."""

    def __init__(self, experts, topk, window=1000):
        info = {"is_mtp": [False], "layers": [7], "experts": experts, "topk": topk}
        self.monitor = Monitor(topk, 1, window, Monitor.fresh_memory(np.zeros((1, experts), np.float32)))
        self.alarms, self.raised, self.maxvio = Alarms(info, IDBalancer(), window), [], []

    def step(self, counts, bias):
        step, tallies = len(self.maxvio) + 1, dict.fromkeys(TALLIES, np.zeros(1, int))
        signals = self.monitor.signals(step, np.array([counts]), np.array([bias], np.float32), tallies)
        self.maxvio.append(signals["maxvio"][0])
        self.raised += self.alarms.check(signals | {"step": step})


def at_the_papers_scale(loop_gain, kd=6e-3, scale=1):
    """A model of a router: 4M tokens a step, and a load that grows exponentially with the bias.

    Each batch favours some experts, which puts MaxVio far above the sampling floor, as in the paper.
    At step 300, one expert becomes twenty times as attractive.
    """
    random, watched, balancer = np.random.default_rng(0), Watched(768, 3), IDBalancer(kd=kd).scaled(scale)
    state, appeal = balancer.init(torch.zeros(1, 768)), random.normal(0, 0.7, 768)
    for step in range(1, 601):
        appeal += random.normal(0, 0.01, 768) + np.log(20) * (step == 300) * (np.arange(768) == 0)
        logits = appeal + random.normal(0, 0.14, 768) + loop_gain / 6e-3 * state.bias[0].double().numpy()
        weights = np.exp(logits - logits.max())
        counts = random.multinomial(3 * 1024 * 4096, weights / weights.sum()).clip(max=1024 * 4096)
        state = balancer.update(state, torch.from_numpy(counts)[None])
        watched.step(counts, state.bias[0].numpy())
    return watched


@pytest.mark.parametrize(("loop_gain", "kd"), [(0.1, 6e-3), (0.5, 6e-3), (0.5, 12e-3), (1, 0)])
def test_the_papers_healthy_figures_are_quiet(loop_gain, kd):
    watched = at_the_papers_scale(loop_gain, kd)
    assert 0.5 < np.median(watched.maxvio) < 1.1 and max(watched.maxvio) > 12
    assert watched.raised == []


def test_high_gains_are_reported_early_at_the_papers_scale():
    alarms = at_the_papers_scale(0.5, scale=10).raised
    assert alarms[0].step <= 20 and all(alarm.message.endswith(LOWER_GAINS) for alarm in alarms)


def test_a_small_swing_is_no_oscillation():
    watched = Watched(8, 2)
    for step in range(30):
        swing = np.array([1, -1] * 4) * (-1) ** step
        watched.step(100_000 + 2000 * swing, 1e-3 * swing)
    assert watched.raised == []


@pytest.mark.parametrize(("window", "steps"), [(25, []), (500, [500])])
def test_one_idle_expert_is_dead_only_after_a_long_window(window, steps):
    watched = Watched(100, 1, window)
    for _ in range(510):
        watched.step([0] + [50] * 99, [0] * 100)
    assert [alarm.step for alarm in watched.raised if "1 of 100 experts" in alarm.message] == steps


def test_few_experts_get_longer_to_recover_from_a_collapse():
    watched = Watched(8, 2)
    for _ in range(100):
        watched.step([1000] + [100] * 4 + [200] * 3, [0] * 8)
    assert [(alarm.kind, alarm.step) for alarm in watched.raised] == [("collapse", 56)]  # 56 * 3 > 1 / 6e-3


def test_an_alarm_is_repeated_only_after_a_quiet_window():
    watched, even, collapsed = Watched(40, 1, window=20), [25] * 40, [961] + [1] * 39
    for counts, steps in ((collapsed, 7), (even, 1), (collapsed, 50), (even, 5), (collapsed, 9), (even, 20)):
        for _ in range(steps):
            watched.step(counts, [0] * 40)
    for _ in range(8):
        watched.step(collapsed, [0] * 40)
    assert [alarm.step for alarm in watched.raised] == [16, 100]
    assert watched.raised[0].message == (
        "collapse in layer 7 at step 16: one expert takes 96% of the tokens (MaxVio 37.4). "
        "Raise balancer.ki and balancer.kd, or lower megatron.lr."
    )
