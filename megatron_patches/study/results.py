"""The study's figures: each run's measures, and `adaptive` against its targets."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from megatron_patches.formats import LIMIT
from megatron_patches.metrics.signals import Array
from megatron_patches.metrics.summary import Summary
from megatron_patches.runs.store import Run
from megatron_patches.study.design import BASELINE, FROM_SCRATCH, OURS, RIVALS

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
    "overridden": "Overridden",
    "loss": "Validation loss",
}


class Target(NamedTuple):
    title: str
    measure: str
    #: How many times lower than the best rival's the measure should be, as a mean over the scenarios.
    factor: float
    #: The same in each scenario.
    each: float = 0


#: A step's load is what one micro-batch a step would show: no rule here depends on their number.
TARGETS = (
    Target("Worst, step 1 included", "worst", 6, each=3),
    Target("Avg", "avg", 2),
    Target("Per micro-batch", "micro", 1.5),
    Target("MTP Worst", "mtp_worst", 1),
    Target("MTP Avg", "mtp_avg", 1),
    Target("MinVio", "minvio", 1),
    Target("Validation MaxVio", "validation", 1),
)
#: Avg also meets its target at this multiple of the limit.
NEAR_THE_LIMIT = 1.15
#: At the end of a long run: the loss over `id`'s, and the look-ahead's time over that of all else.
MOST_LOSS, MOST_TIME = 0.003, 0.03


def measure(run: Run) -> dict[str, float]:
    """Each of `MEASURES`, and the limit and cost of `adaptive`; NaN for one that the run has not recorded."""
    summary, backbone = Summary(run.is_mtp).extend(run.records).values(), ~run.is_mtp
    return {
        "worst": summary["backbone/maxvio_worst"],
        "avg": summary["backbone/maxvio_avg"],
        "micro": _mean(run.maxvio_micro[:, backbone]),
        "minvio": summary["backbone/minvio_avg"],
        "mtp_worst": summary.get("mtp/maxvio_worst", np.nan),
        "mtp_avg": summary.get("mtp/maxvio_avg", np.nan),
        "validation": _mean(run.validation["maxvio"][:, backbone]),
        "overridden": _mean(run.overridden_share[:, backbone]),
        "loss": _mean(run.validation["lm_loss"][-1:]),
        "over_limit": _over_limit(run),
    } | _look_ahead_cost(run)


def _over_limit(run: Run) -> float:
    """The backbone's MaxVio over the limit of any causal bias, in the steps whose limit was measured."""
    limits = LIMIT.read(run.folder)["steps"] if (run.folder / LIMIT.file).exists() else {}
    tested_S = np.isin(run.steps, list(map(int, limits)))
    return _mean(run.maxvio[tested_S][:, ~run.is_mtp]) / _mean(np.array(list(limits.values())))


def _look_ahead_cost(run: Run) -> dict[str, float]:
    """The share of steps that look, and their looks' time over that of all else. Step 1 also compiles."""
    seconds_S = getattr(run, "look_ahead_seconds", np.full(len(run.steps), np.nan))
    looking, whole = _mean(seconds_S[1:]), _mean(run.step_seconds[1:])
    return {"looks": _mean(np.sign(seconds_S)), "look_time": looking / (whole - looking)}


def interval(differences: Array) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval by Student's t; NaN for a single value."""
    if (freedom := len(differences) - 1) < 1:
        return float(differences.mean()), np.nan
    # With t = sqrt(freedom) * tan(angle), the density of the angle is a power of its cosine.
    angles = np.linspace(0, np.pi / 2, 100_001)
    below = np.cumsum(np.cos(angles) ** (freedom - 1))
    t = np.sqrt(freedom) * np.tan(np.interp(0.95 * below[-1], below, angles))
    return float(differences.mean()), float(t * differences.std(ddof=1) / np.sqrt(len(differences)))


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

    def pairs(self, scenario: str, arm: str, other: str) -> list[int]:
        """The seeds that both arms have. Such runs share their first weights, data and validation batches."""
        arms = self.runs.get(scenario, {})
        return sorted(set(arms.get(arm, ())) & set(arms.get(other, ())))

    def ratios(self, scenario: str, arm: str, other: str, name: str) -> Array:
        arms, seeds = self.figures[scenario], self.pairs(scenario, arm, other)
        return np.array([arms[arm][seed][name] / arms[other][seed][name] for seed in seeds])

    def loss_over(self, scenario: str, arm: str, other: str = BASELINE) -> dict[int, tuple[float, float]]:
        """At each step that all pairs validated: an arm's loss less another's, as by `interval`."""
        differences: dict[int, list[float]] = collections.defaultdict(list)
        for seed in (seeds := self.pairs(scenario, arm, other)):
            ours, theirs = (
                dict(self.runs[scenario][who][seed].validation[["step", "lm_loss"]].tolist())
                for who in (arm, other)
            )
            for step in (step for step in ours if step in theirs):
                differences[step].append(ours[step] - theirs[step])
        return {
            step: interval(np.array(all_)) for step, all_ in differences.items() if len(all_) == len(seeds)
        }

    def contest(self, scenario: str, name: str) -> Contest | None:
        """Compare `adaptive` with whichever rival is best in this scenario and in this measure."""
        arms = self.figures.get(scenario, {})
        rivals = [rival for rival in RIVALS if rival in arms]
        seeds = sorted(set(arms.get(OURS, ())).intersection(*(arms[rival] for rival in rivals)))
        if not rivals or not seeds:
            return None
        of = {who: np.array([arms[who][seed][name] for seed in seeds]) for who in (OURS, *rivals)}
        best = min(rivals, key=lambda rival: geometric_mean(of[rival]))
        is_complete = len(rivals) == len(RIVALS) and len(seeds) >= FEWEST_SEEDS
        is_known = np.isfinite(of[OURS] + of[best]).all()
        return Contest(of[OURS], best, of[best], is_complete) if is_known else None

    def reached(self, target: Target) -> dict[str, Contest]:
        contests = {scenario: self.contest(scenario, target.measure) for scenario in FROM_SCRATCH}
        return {scenario: contest for scenario, contest in contests.items() if contest is not None}


def _mean(values: Array) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean(dtype=float)) if known.size else np.nan
