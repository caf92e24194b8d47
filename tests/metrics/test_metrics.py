"""Each signal of a real two-rank run, against plain loops over what its routers were given."""

import math
from collections import Counter, defaultdict
from itertools import product
from statistics import correlation, mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches import load_run
from megatron_patches.metrics.signals import ROUTER_SIGNALS, Monitor, sampling_floor
from megatron_patches.tallies import TALLIES
from tests.support.training import EP, train

STEPS, ROUTERS, EXPERTS, TOPK, WINDOW = 4, 5, 128, 3, 2
TOKENS, MICRO_BATCH_TOKENS = 256, 64


class Witness:
    """Routes every micro-batch again by itself. `result[phase, step, router]` lists what it saw."""

    def on_train_start(self, context):
        self.result = defaultdict(list)
        layers = [m for chunk in context.model for m in chunk.modules() if "router" in m._modules]
        for index, layer in enumerate(sorted(layers, key=lambda layer: layer.router.is_mtp_layer)):
            layer.register_forward_hook(
                lambda layer, args, output, index=index: self.see(index, layer.router, args[0], output[0])
            )

    def on_train_step_start(self, context):
        self.when = "train", context.train_state.iteration + 1

    def on_eval_start(self, context):
        self.when = "validation", context.train_state.iteration

    def see(self, index, router, hidden, output):
        scores = (hidden.detach().flatten(0, 1).float() @ router.weight.detach().float().T).sigmoid()
        chosen, unbiased = (
            [set(row) for row in values.argsort(descending=True)[:, :TOPK].tolist()]
            for values in (scores + router.expert_bias, scores)
        )
        self.result[*self.when, index].append(
            {
                "counts": Counter(expert for experts in chosen for expert in experts),
                "overridden": sum(len(a - b) for a, b in zip(chosen, unbiased, strict=True)),
                "magnitude": output.detach().abs().mean().item(),
            }
        )


@pytest.fixture(scope="module")
def witnessed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    settings = (f"num_experts={EXPERTS}", "moe_expert_capacity_factor=1", "eval_interval=3")
    outcome = train(folder, EP, *(f"megatron.{s}" for s in settings), probe=Witness(), ranks=2).ok()
    return load_run(folder), outcome.results


def loads(calls):
    return [sum(call["counts"][expert] for call in calls) for expert in range(EXPERTS)]


def expected_signals(run, ranks, step, router):
    def loads_at(step):
        return loads([call for rank in ranks for call in rank["train", step, router]])

    def bias_at(step):
        return run.bias[step - 1, router].astype(float) if step > 0 else np.zeros(EXPERTS)

    by_rank = [rank["train", step, router] for rank in ranks]
    calls, n, total = by_rank[0] + by_rank[1], loads_at(step), TOKENS * TOPK
    m, capacity = total / EXPERTS, math.ceil(MICRO_BATCH_TOKENS * TOPK / EXPERTS)
    error, before = ([(m - load) / m for load in loads_at(at)] for at in (step, step - 1))
    growing = mean(b * (e - b) > 0 for e, b in zip(error, before, strict=True)) if step > 1 else 0
    window = [loads_at(at) for at in range(step - WINDOW + 1, step + 1)]
    at_interval = {
        "bias_drift": mean(abs(bias_at(step) - bias_at(step - WINDOW))),
        "overridden_share": sum(call["overridden"] for call in calls) / total,
        "output_magnitude": mean(call["magnitude"] for call in calls),
    }
    return {
        "maxvio": (max(n) - m) / m,
        "minvio": (m - min(n)) / m,
        "top10_share": sum(sorted(n)[-13:]) / total,
        "maxvio_micro": mean(max(loads([call])) / mean(loads([call])) - 1 for call in calls),
        "maxvio_rank": mean(max(loads(own)) / mean(loads(own)) - 1 for own in by_rank),
        "ep_imbalance": max(sum(n[: EXPERTS // 2]), sum(n[EXPERTS // 2 :])) / (total / 2),
        "dead_share": mean(not any(expert) for expert in zip(*window, strict=True)) if step >= WINDOW else 0,
        "dropped_share": sum(max(0, load - capacity) for call in calls for load in loads([call])) / total,
        "gate_share": growing,
        "worsening_share": growing,
        "error_correlation": correlation(error, before) if step > 1 else 0,
        "bias_step": mean(abs(bias_at(step) - bias_at(step - 1))),
        "bias_span": max(bias_at(step)) - min(bias_at(step)),
    } | {name: value if step % 2 == 0 else math.nan for name, value in at_interval.items()}


@pytest.fixture(scope="module")
def expected(witnessed):
    return [[expected_signals(*witnessed, s, r) for r in range(ROUTERS)] for s in range(1, STEPS + 1)]


@pytest.mark.parametrize("signal", ROUTER_SIGNALS)
def test_a_signal_follows_its_definition(witnessed, expected, signal):
    values = np.array([[router[signal] for router in step] for step in expected])
    assert np.nanmax(np.abs(values)) > 0, "the run does not exercise this signal"
    np.testing.assert_allclose(getattr(witnessed[0], signal), values, rtol=1e-4, atol=1e-7)


def test_validation_is_measured_apart_from_training(witnessed):
    run, ranks = witnessed
    assert run.validation["step"].tolist() == [3, 4]
    for record, router in product(run.validation, range(ROUTERS)):
        n = loads([call for rank in ranks for call in rank["validation", record["step"], router]])
        assert sum(n) == TOKENS * TOPK
        assert record["maxvio"][router] == pytest.approx(max(n) / mean(n) - 1)
        assert record["minvio"][router] == pytest.approx(1 - min(n) / mean(n))


def test_the_steps_own_figures_match_megatrons_log(witnessed):
    run = witnessed[0]
    assert run.tokens.tolist() == [256, 512, 768, 1024] and (run.assignments == TOKENS * TOPK).all()
    assert run.maxvio_floor == pytest.approx(sampling_floor(TOKENS, EXPERTS, TOPK))
    log = (run.folder / "logs" / "rank1.log").read_text()
    reported = log.split("validation loss at iteration 3 | lm loss value: ")[1].split()[0]
    assert run.validation["lm_loss"][0] == pytest.approx(float(reported), rel=1e-5)


@pytest.mark.parametrize(
    ("tokens", "experts", "topk", "tolerance"),
    [(256, 768, 3, 0.02), (4096, 768, 3, 0.02), (1024 * 4096, 768, 3, 0.02), (4096, 8, 2, 0.1)],
)
def test_the_floor_is_what_random_routing_shows(tokens, experts, topk, tolerance):
    random = np.random.default_rng(0)
    if experts > 100 * topk:  # a token hardly ever draws an expert twice
        counts = random.multinomial(tokens * topk, [1 / experts] * experts, size=1000)
    else:
        counts = (random.random((300, tokens, experts)).argsort(-1) < topk).sum(1)
    simulated = (counts.max(1) / counts.mean(1) - 1).mean()
    assert sampling_floor(tokens, experts, topk) == pytest.approx(simulated, rel=tolerance)


@given(st.lists(st.lists(st.integers(0, 2**31 - 1), min_size=4, max_size=4), min_size=1, max_size=3))
def test_signals_stay_finite_and_in_range(steps):
    bias = np.zeros((1, 4), np.float32)
    monitor = Monitor(1, 2, 2, Monitor.fresh_memory(bias))
    for step, counts in enumerate([[0, 0, 0, 0], *steps], 1):
        values = monitor.signals(step, np.array([counts]), bias, dict.fromkeys(TALLIES, np.zeros(1, int)))
        assert all(np.isfinite(value).all() for value in values.values())
        assert 0 <= values["maxvio"] <= 3 and 0 <= values["minvio"] <= 1 <= values["ep_imbalance"] <= 2
        assert abs(values["error_correlation"]) <= 1 + 1e-6
