"""The study's results as Markdown tables and one plot."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.figure import Figure

from megatron_patches.report.comparison import COLOURS
from megatron_patches.report.plot import save_figure, style_panels
from megatron_patches.study.design import (
    ABLATIONS,
    BASELINE,
    CONTINUED,
    FROM_SCRATCH,
    LONG,
    MUON,
    OURS,
    STANDARD,
)
from megatron_patches.study.results import (
    FEWEST_SEEDS,
    MEASURES,
    MOST_LOSS,
    MOST_TIME,
    NEAR_THE_LIMIT,
    TARGETS,
    Results,
    geometric_mean,
)

PLOTTED = ("aux_loss", "sign", "frozen", "quantile", "id", "adaptive")


def tables(results: Results) -> str:
    """Every table for which there are runs."""
    parts = [verdicts(results), *(leads(results, scenario) for scenario in (CONTINUED, MUON))]
    parts += [long_runs(results), *(scenario_table(results, scenario) for scenario in results.runs)]
    return "\n\n".join(filter(None, [*parts, ablations(results)])) + "\n"


def verdicts(results: Results) -> str:
    """A table of `adaptive` against the best rival. A verdict needs all three scenarios."""
    scenarios = [scenario for scenario in FROM_SCRATCH if results.contest(scenario, "avg")]
    over_limit = {name: geometric_mean(results.values(name, OURS, "over_limit")) for name in scenarios}
    rows = [["Times lower than the best rival", *scenarios, "Geometric mean", "Target", "Verdict"]]
    for target in TARGETS:
        if not (contests := results.reached(target)):
            continue
        factors = [contest.factor for contest in contests.values()]
        is_complete = sum(contest.is_complete for contest in contests.values()) == len(FROM_SCRATCH)
        is_met = geometric_mean(factors) >= target.factor and min(factors) >= target.each
        cells = {name: f"{contest.factor:.2f} ({contest.rival})" for name, contest in contests.items()}
        wanted = f"{target.factor:g}" + f", and {target.each:g} in each" * bool(target.each)
        row = [target.title, *(cells.get(name, "-") for name in scenarios), f"{geometric_mean(factors):.2f}"]
        rows.append([*row, wanted, _verdict(is_met, is_complete)])
        if target.measure == "avg" and math.isfinite(mean := geometric_mean(over_limit.values())):
            row = ["or: Avg over the limit", *(f"{ratio:.2f}" for ratio in (*over_limit.values(), mean))]
            rows.append([*row, f"at most {NEAR_THE_LIMIT}", _verdict(mean <= NEAR_THE_LIMIT, is_complete)])
    return _table(rows)


def leads(results: Results, scenario: str) -> str:
    """The same for a scenario in which `adaptive` only has to be no worse."""
    contests = {target.title: results.contest(scenario, target.measure) for target in TARGETS}
    rows = [
        [title, f"{contest.factor:.2f} ({contest.rival})", _verdict(contest.factor >= 1, contest.is_complete)]
        for title, contest in contests.items()
        if contest
    ]
    return _table([["Times lower than the best rival", scenario, "No worse"], *rows])


def long_runs(results: Results) -> str:
    """What `adaptive` costs in a long run: its validation loss over `id`'s, and its time."""
    if not (losses := results.loss_over(LONG, OURS)):
        return ""
    is_complete = len(results.pairs(LONG, OURS, BASELINE)) >= FEWEST_SEEDS
    looks, time = (float(np.mean(results.values(LONG, OURS, name))) for name in ("looks", "look_time"))
    over_time = [["Step", *map(str, losses)], [f"Loss over {BASELINE}", *map(_signed, losses.values())]]
    last = losses[max(losses)]
    costs = [
        ["A long run", OURS, "Target", "Verdict"],
        [
            f"Last loss over {BASELINE}",
            _signed(last),
            str(MOST_LOSS),
            _verdict(last[0] <= MOST_LOSS, is_complete),
        ],
        [f"Time of the looks, in {looks:.0%} of the steps", f"{time:.1%}", f"{MOST_TIME:.0%}"],
    ]
    costs[-1].append(_verdict(time <= MOST_TIME, is_complete))
    return f"{_table(costs)}\n\n{_table(over_time)}"


def scenario_table(results: Results, scenario: str) -> str:
    """A table of geometric means over the seeds. Worst, the least steady, also has its range."""
    every = results.runs[scenario]
    paired = [arm for arm in ABLATIONS if results.pairs(scenario, arm, OURS)]  # these have their own table
    arms = {arm: seeds for arm, seeds in every.items() if arm not in paired}
    means = {
        name: {arm: geometric_mean(results.values(scenario, arm, name)) for arm in arms} for name in MEASURES
    }
    names = [name for name in MEASURES if not all(map(math.isnan, means[name].values()))]
    rows = [[scenario, "Seeds", *(MEASURES[name] for name in names)]]
    rows[0] += [f"Over {BASELINE}"] * (BASELINE in arms)
    for arm, seeds in arms.items():
        cells = {name: _number(means[name][arm], name) for name in names}
        if len(worst := results.values(scenario, arm, "worst")) > 1:
            cells["worst"] += f" ({min(worst):.1f}-{max(worst):.1f})"
        if BASELINE in arms:
            cells["over"] = "0" if arm == BASELINE else _last(results.loss_over(scenario, arm))
        rows.append([arm, str(len(seeds)), *cells.values()])
    return _table(rows)


def ablations(results: Results) -> str:
    """Each measure without one part of `adaptive`, over that with it for the same seed, and the range."""
    names = ("worst", "avg", "mtp_worst", "mtp_avg")
    rows = [[f"Over {OURS}", "Seeds", *(MEASURES[name] for name in names), MEASURES["loss"]]]
    for arm in ABLATIONS:
        if seeds := results.pairs(STANDARD, arm, OURS):
            ratios = (results.ratios(STANDARD, arm, OURS, name) for name in names)
            cells = (f"{geometric_mean(r):.2f}x ({r.min():.2f}-{r.max():.2f})" for r in ratios)
            rows.append([arm, str(len(seeds)), *cells, _last(results.loss_over(STANDARD, arm, OURS))])
    return _table(rows)


def render_plot(results: Results) -> bytes:
    """The worst backbone layer at each step: the median over the seeds, and their range."""
    figure = Figure(figsize=(max(6, 3 * len(results.runs)), 3.6), dpi=130, layout="constrained")
    panels, lines = figure.subplots(1, len(results.runs), sharey=True, squeeze=False)[0], {}
    for axes, arms in zip(panels, results.runs.values(), strict=True):
        for arm in (arm for arm in PLOTTED if arm in arms):
            runs = list(arms[arm].values())
            worst_NS = np.array([run.maxvio[:, ~run.is_mtp].max(1) for run in runs])
            steps, colour = runs[0].steps, COLOURS[arm]
            axes.fill_between(steps, worst_NS.min(0), worst_NS.max(0), color=colour, alpha=0.15, lw=0)
            (lines[arm],) = axes.plot(steps, np.median(worst_NS, axis=0), color=colour, lw=1.2)
    style_panels(panels, list(results.runs))
    panels[0].set_ylabel("MaxVio, worst layer")
    return save_figure(figure, list(lines.values()), list(lines), "png")


def _verdict(is_met: bool, is_complete: bool) -> str:
    return "incomplete" if not is_complete else "met" if is_met else "missed"


def _last(losses: dict[int, tuple[float, float]]) -> str:
    return _signed(losses[max(losses)]) if losses else "-"


def _signed(difference: tuple[float, float]) -> str:
    mean, half_width = difference
    return f"{mean:+.4f}" + f" ± {half_width:.4f}" * math.isfinite(half_width)


def _number(value: float, name: str) -> str:
    decimals = {"worst": 1, "mtp_worst": 1, "minvio": 3, "loss": 3}.get(name, 2)
    return "-" if math.isnan(value) else f"{value:.{decimals}f}"


def _table(rows: Iterable[list[str]]) -> str:
    """A Markdown table, aligned so that it also reads in a terminal. Nothing, without a body."""
    head, *body = rows
    if not body:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    lines = (head, ["-" * width for width in widths], *body)
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
