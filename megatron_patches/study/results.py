"""The study's figures: each run's measures, and `adaptive` against its targets."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from megatron_patches.metrics.signals import Array
from megatron_patches.metrics.summary import Summary
from megatron_patches.runs.store import Run
from megatron_patches.study.design import FROM_SCRATCH, ONE_BATCH, RIVALS

#: For each scenario and arm, its finished runs by their seed.
Runs = dict[str, dict[str, dict[int, Run]]]

FEWEST_SEEDS = 3
MEASURES = {
    "worst": "Worst",
    "avg": "Avg",
    "micro": "Per micro-batch",
    "minvio": "MinVio",
    "mtp_worst": "MTP Worst",
    "mtp_avg": "MTP Avg",
    "validation": "Validation MaxVio",
    "drift": "Late drift x 1000",
    "overridden": "Overridden",
    "loss": "Validation loss",
}


class Target(NamedTuple):
    title: str
    measure: str
    #: How many times lower than the best rival's the measure should be.
    factor: float
    arm: str = "adaptive"


TARGETS = (
    Target("Worst MaxVio, step 1 included", "worst", 5),
    Target("Avg MaxVio", "avg", 2),
    Target("MaxVio per micro-batch", "micro", 1.25),
    Target("Worst, with one micro-batch a step", "worst", 1.5, ONE_BATCH),
    Target("Avg, with one micro-batch a step", "avg", 1.3, ONE_BATCH),
    Target("MTP MaxVio, Worst", "mtp_worst", 1),
    Target("MTP MaxVio, Avg", "mtp_avg", 1),
    Target("MinVio", "minvio", 1),
    Target("Validation MaxVio, bias frozen", "validation", 1),
    Target("Late bias drift", "drift", 1),
)


def measure(run: Run) -> dict[str, float]:
    """Each of `MEASURES`; NaN for one that the run has not recorded."""
    summary, backbone = Summary(run.is_mtp).extend(run.records).values(), ~run.is_mtp
    drift_SR = run.bias_drift[:, backbone]
    return {
        "worst": summary["backbone/maxvio_worst"],
        "avg": summary["backbone/maxvio_avg"],
        "micro": _mean(run.maxvio_micro[:, backbone]),
        "minvio": summary["backbone/minvio_avg"],
        "mtp_worst": summary.get("mtp/maxvio_worst", np.nan),
        "mtp_avg": summary.get("mtp/maxvio_avg", np.nan),
        "validation": _mean(run.validation["maxvio"][:, backbone]),
        "drift": 1000 * _mean(drift_SR[np.isfinite(drift_SR[:, 0])][-1:]),
        "overridden": _mean(run.overridden_share[:, backbone]),
        "loss": _mean(run.validation["lm_loss"][-1:]),
    }


def geometric_mean(values: Iterable[float]) -> float:
    with np.errstate(divide="ignore"):  # a bias that never moves
        return float(np.exp(np.log(list(values)).mean()))


class Contest(NamedTuple):
    """One measure in one scenario, for the seeds that an arm and all its rivals have."""

    ours: Array
    rival: str
    theirs: Array
    #: Enough for a verdict: `id` and `quantile` both took part, with `FEWEST_SEEDS`.
    is_complete: bool

    @property
    def factor(self) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.divide(geometric_mean(self.theirs), geometric_mean(self.ours)))


class Results:
    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.figures = {
            scenario: {
                arm: {seed: measure(run) for seed, run in seeds.items()} for arm, seeds in arms.items()
            }
            for scenario, arms in runs.items()
        }

    def values(self, scenario: str, arm: str, name: str) -> list[float]:
        return [figures[name] for figures in self.figures[scenario][arm].values()]

    def contest(self, scenario: str, name: str, arm: str = "adaptive") -> Contest | None:
        """Compare an arm with whichever rival is best in this scenario and in this measure."""
        arms = self.figures.get(scenario, {})
        rivals = [rival for rival in RIVALS if rival in arms]
        seeds = sorted(set(arms.get(arm, ())).intersection(*(arms[rival] for rival in rivals)))
        if not rivals or not seeds:
            return None
        of = {who: np.array([arms[who][seed][name] for seed in seeds]) for who in (arm, *rivals)}
        best = min(rivals, key=lambda rival: geometric_mean(of[rival]))
        is_complete = {"id", "quantile"} <= set(rivals) and len(seeds) >= FEWEST_SEEDS
        return (
            Contest(of[arm], best, of[best], is_complete) if np.isfinite(of[arm] + of[best]).all() else None
        )

    def reached(self, target: Target) -> dict[str, Contest]:
        contests = {scenario: self.contest(scenario, target.measure, target.arm) for scenario in FROM_SCRATCH}
        return {scenario: contest for scenario, contest in contests.items() if contest is not None}


def _mean(values: Array) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean(dtype=float)) if known.size else np.nan
