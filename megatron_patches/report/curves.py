"""The report's charts over steps, each as one thinned curve for every setting."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from megatron_patches.metrics.signals import Array
from megatron_patches.metrics.summary import router_groups
from megatron_patches.metrics.thinning import bucket_means, kept_indices
from megatron_patches.report.comparison import Member, Setting, median_and_range

MAIN_BUCKETS, OTHER_BUCKETS = 600, 150


class Chart(NamedTuple):
    section: str
    title: str
    signal: str
    hint: str
    log: bool = False
    #: Draw the sampling floor too.
    floor: bool = False
    #: The maximum over the layers, not their mean.
    worst: bool = False
    table: str = "records"
    #: A curve that never leaves this value says nothing, and is left out.
    idle: float | None = None


MAXVIO = Chart("main", "MaxVio, mean of the layers", "maxvio", "The busiest expert's excess load", True, True)
WORST = MAXVIO._replace(title="MaxVio, worst layer", hint="Its peak is the table's Worst", worst=True)
CHARTS = (
    MAXVIO,
    WORST,
    Chart("main", "MinVio", "minvio", "The idlest expert's missing load; 1 is no token"),
    Chart("main", "LM loss", "lm_loss", "On the training batch"),
    Chart("bias", "Bias drift", "bias_drift", "Mean |change of b| over a window", log=True, idle=0),
    Chart("bias", "Gate share", "gate_share", "Experts whose D term acts"),
    Chart("bias", "Bias step", "bias_step", "Mean |change of b| in one update", log=True, idle=0),
    Chart("bias", "Bias span", "bias_span", "Largest minus smallest; the scores span under 1", idle=0),
    Chart("bias", "Overridden choices", "overridden_share", "Share that the bias changed", idle=0),
    Chart("bias", "Error correlation", "error_correlation", "With the step before; negative is overshoot"),
    Chart("bias", "Worsening errors", "worsening_share", "Share that grew in place; near 0 is overshoot"),
    Chart("load", "Busiest 10% of experts", "top10_share", "Their share of the assignments"),
    Chart("load", "Dead experts", "dead_share", "Share without a token for a whole window"),
    Chart("load", "MaxVio per micro-batch", "maxvio_micro", "What one forward pass sees", log=True),
    Chart("load", "MaxVio per rank", "maxvio_rank", "Within each rank's own tokens", log=True),
    Chart("load", "Expert-parallel imbalance", "ep_imbalance", "Busiest rank over the mean", idle=1),
    Chart("load", "Dropped assignments", "dropped_share", "Share lost to the capacity factor", idle=0),
    Chart("model", "Validation MaxVio", "maxvio", "With the bias frozen", log=True, table="validation"),
    Chart("model", "Validation loss", "lm_loss", "With the bias frozen", table="validation"),
    Chart("model", "Gradient norm", "grad_norm", "Before clipping", log=True),
    Chart("model", "MoE output magnitude", "output_magnitude", "Mean absolute value", log=True),
    Chart("model", "Seconds per step", "step_seconds", "As the last rank's host sees them"),
)
FLOOR = Chart("floor", "Sampling floor", "maxvio_floor", "")


class Curve(NamedTuple):
    """The median over a setting's seeds and their range, at some of the real steps."""

    steps: Array
    middle: Array
    low: Array
    high: Array
    #: If points were left out: the middle step and the mean of each bucket.
    trend: tuple[Array, Array] | None


def curves(setting: Setting, chart: Chart) -> dict[str, Curve]:
    """A chart's curves: for `backbone` and `mtp`, or for `model` if the signal is not a router's."""
    seeds = [getattr(member, chart.table) for member in setting.members]
    steps, shared = _shared_steps([np.array(table["step"]) for table in seeds])
    series = [_by_part(m, table, chart) for m, table in zip(setting.members, seeds, strict=True)]
    buckets = MAIN_BUCKETS if chart.section == "main" else OTHER_BUCKETS
    found = {}
    for part in series[0]:
        band = median_and_range(seed[part][rows] for seed, rows in zip(series, shared, strict=True))
        known = np.isfinite(band).all(0)
        if known.any():
            found[part] = _thinned(steps[known], [values[known] for values in band], buckets)
    return found


def _shared_steps(seeds: list[Array]) -> tuple[Array, list[Any]]:
    """The steps that every seed has, and where each has them."""
    if all(np.array_equal(steps, seeds[0]) for steps in seeds):
        return seeds[0], [slice(None)] * len(seeds)
    shared = functools.reduce(np.intersect1d, seeds)
    return shared, [np.searchsorted(steps, shared) for steps in seeds]


def _by_part(member: Member, table: Array, chart: Chart) -> dict[str, Array]:
    values = table[chart.signal]
    if values.ndim == 1:
        return {"model": np.array(values)}
    over_layers: Callable[[Array], Array] = (
        (lambda part: part.max(1)) if chart.worst else (lambda part: np.einsum("sr->s", part) / part.shape[1])
    )
    groups = router_groups(member.run.is_mtp)
    return {part: over_layers(values[:, routers[0] : routers[-1] + 1]) for part, routers in groups.items()}


def _thinned(steps: Array, band: list[Array], buckets: int) -> Curve:
    middle, low, high = band
    kept = kept_indices(middle, low, high, buckets)
    trend = None
    if len(steps) > 2 * buckets:
        trend = bucket_means(steps, buckets), bucket_means(middle, buckets)
    return Curve(steps[kept], middle[kept], low[kept], high[kept], trend)
