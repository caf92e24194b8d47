"""Every signal, from one step's counts and biases. docs/metrics.md gives the formulas."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_patches.runs.store import Fields
from megatron_patches.tallies import RESOLUTION

Array = NDArray[Any]

ROUTER_SIGNALS = (
    *("maxvio", "minvio", "top10_share", "maxvio_micro", "maxvio_rank", "ep_imbalance", "dead_share"),
    *("dropped_share", "gate_share", "bias_step", "bias_drift", "bias_span", "error_correlation"),
    *("worsening_share", "overridden_share", "output_magnitude"),
)
STEP_SIGNALS = ("lm_loss", "grad_norm", "step_seconds", "look_ahead_seconds", "maxvio_floor")


def table_fields(routers: int, experts: int) -> dict[str, Fields]:
    step: Fields = [["step", "<i8", []]]
    return {
        "steps": [
            *step,
            ["tokens", "<i8", []],
            ["assignments", "<i8", [routers]],
            *([name, "<f4", []] for name in STEP_SIGNALS),
            *([name, "<f4", [routers]] for name in ROUTER_SIGNALS),
            ["skipped", "?", []],
        ],
        "loads": [*step, ["counts", "<i4", [routers, experts]], ["bias", "<f4", [routers, experts]]],
        "validation": [
            *step,
            ["lm_loss", "<f4", []],
            ["maxvio", "<f4", [routers]],
            ["minvio", "<f4", [routers]],
        ],
    }


def over_mean(load_R: Array, counts_RE: Array) -> Array:
    """`load / m - 1` with `m = mean(n)`; 0 for a router that saw no token."""
    total_R = counts_RE.sum(-1)
    return (load_R * counts_RE.shape[-1] - total_R) / np.maximum(total_R, 1)


def load_over_mean(counts_RE: Array) -> Array:
    """`n / m` for each expert; 0 for a router that saw no token."""
    return counts_RE / np.maximum(counts_RE.mean(-1, keepdims=True), 1e-9)


def violations(counts_RE: Array) -> dict[str, Array]:
    return {
        "maxvio": over_mean(counts_RE.max(-1), counts_RE),
        "minvio": np.abs(over_mean(counts_RE.min(-1), counts_RE)),
    }


@functools.lru_cache(maxsize=64)
def sampling_floor(tokens: int, experts: int, topk: int) -> float:
    """The expected MaxVio of uniform random routing: the mean of the largest of E binomial loads."""
    share = topk / experts
    mean = tokens * share
    if mean == 0 or share == 1:
        return 0.0
    reach = 10 * math.sqrt(mean) + 20
    loads = np.arange(max(0, int(mean - reach)), min(tokens, int(mean + reach)) + 1)
    log_pmf = np.cumsum(np.log((tokens - loads + 1) / np.maximum(loads, 1) * share / (1 - share)))
    cdf = np.cumsum(np.exp(log_pmf - log_pmf.max()))
    return float(loads @ np.diff((cdf / cdf[-1]) ** experts, prepend=0) / mean - 1)


@dataclass
class Monitor:
    """Computes the signals, and remembers what those that span several steps need."""

    topk: int
    expert_ranks: int
    window: int
    #: Saved with each checkpoint, so that a resumed run logs what an unbroken one would.
    memory: dict[str, Array]

    @staticmethod
    def fresh_memory(bias_RE: Array) -> dict[str, Array]:
        return {
            "bias": bias_RE.copy(),
            "window_bias": bias_RE.copy(),
            "deviation": np.zeros(bias_RE.shape, np.float32),
            "idle_steps": np.zeros(bias_RE.shape, np.int32),
        }

    def signals(
        self, step: int, counts_RE: Array, bias_RE: Array, tallies: dict[str, Array]
    ) -> dict[str, Any]:
        memory, experts = self.memory, counts_RE.shape[1]
        total_R = counts_RE.sum(-1)
        divisor_R = np.maximum(total_R, 1)
        busiest = max(1, round(experts / 10))
        by_rank = counts_RE.reshape(len(counts_RE), self.expert_ranks, -1).sum(-1)
        deviation_RE = over_mean(counts_RE.T, counts_RE).T.astype(np.float32, order="C")
        before_RE = memory["deviation"]
        norms_R = np.linalg.norm(deviation_RE, axis=-1) * np.linalg.norm(before_RE, axis=-1)
        idle_RE = np.where(counts_RE > 0, np.int32(0), memory["idle_steps"] + 1)
        values: dict[str, Any] = violations(counts_RE) | {
            "assignments": total_R,
            "maxvio_floor": sampling_floor(int(total_R.max()) // self.topk, experts, self.topk),
            "top10_share": np.partition(counts_RE, -busiest, axis=-1)[:, -busiest:].sum(-1) / divisor_R,
            "maxvio_micro": over_mean(tallies["micro_peaks"], counts_RE),
            "maxvio_rank": over_mean(tallies["rank_peaks"], counts_RE),
            "ep_imbalance": 1 + over_mean(by_rank.max(-1), by_rank),
            "dead_share": (idle_RE >= self.window).mean(-1),
            "dropped_share": tallies["dropped"] / divisor_R,
            "bias_step": np.abs(bias_RE - memory["bias"]).mean(-1),
            "bias_span": np.ptp(bias_RE, axis=-1),
            "error_correlation": (deviation_RE * before_RE).sum(-1) / np.maximum(norms_R, 1e-30),
            "worsening_share": (before_RE * (deviation_RE - before_RE) > 0).mean(-1),
        }
        if tallies["output_calls"].any():
            values["overridden_share"] = tallies["overridden"] / divisor_R
            values["output_magnitude"] = (
                tallies["output_sum"] * RESOLUTION / np.maximum(tallies["output_calls"], 1)
            )
        if tallies["loss_tokens"].any():  # for a trainer that does not reduce its loss
            values["lm_loss"] = tallies["loss_sum"].sum() * RESOLUTION / tallies["loss_tokens"].sum()
        if step % self.window == 0:
            values["bias_drift"] = np.abs(bias_RE - memory["window_bias"]).mean(-1)
            memory["window_bias"] = bias_RE.copy()
        memory.update(bias=bias_RE.copy(), deviation=deviation_RE, idle_steps=idle_RE)
        return values
