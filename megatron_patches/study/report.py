"""The study's results as Markdown tables and one plot."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.figure import Figure

from megatron_patches.report.comparison import COLOURS
from megatron_patches.report.plot import save_figure, style_panels
from megatron_patches.study.design import FROM_SCRATCH
from megatron_patches.study.results import MEASURES, TARGETS, Results, geometric_mean

PLOTTED = ("aux_loss", "sign", "frozen", "quantile", "id", "adaptive")


def verdicts(results: Results) -> str:
    """A table of `adaptive` against the best rival. A verdict needs all three scenarios."""
    scenarios = [scenario for scenario in FROM_SCRATCH if scenario in results.runs]
    balance = [["Times lower than the best rival", *scenarios, "Geometric mean", "Target", ""]]
    for target in TARGETS:
        if contests := results.reached(target):
            cells = {name: f"{contest.factor:.2f} ({contest.rival})" for name, contest in contests.items()}
            factor = geometric_mean(contest.factor for contest in contests.values())
            complete = sum(contest.is_complete for contest in contests.values()) == len(FROM_SCRATCH)
            verdict = _verdict(factor >= target.factor, complete)
            row = [target.title, *(cells.get(name, "-") for name in scenarios)]
            balance.append([*row, f"{factor:.2f}", f"{target.factor:g}", verdict])
    loss = [["Validation loss", "adaptive", "Best rival", "Difference", "The rival's range over seeds", ""]]
    for scenario in results.runs:
        if contest := results.contest(scenario, "loss"):
            ours, theirs, spread = contest.ours.mean(), contest.theirs.mean(), np.ptp(contest.theirs)
            verdict = _verdict(ours - theirs <= spread, contest.is_complete)
            row = [scenario, f"{ours:.3f}", f"{theirs:.3f} ({contest.rival})", f"{ours - theirs:+.3f}"]
            loss.append([*row, f"{spread:.3f}", verdict])
    return "\n\n".join(_table(rows) for rows in (balance, loss) if len(rows) > 1)


def scenario_table(results: Results, scenario: str) -> str:
    """A table of geometric means over the seeds. Worst, the least steady, also has its range."""
    rows = [[scenario, "Seeds", *MEASURES.values()]]
    for arm, seeds in results.runs[scenario].items():
        cells = {
            name: _number(geometric_mean(results.values(scenario, arm, name)), name) for name in MEASURES
        }
        if len(worst := results.values(scenario, arm, "worst")) > 1:
            cells["worst"] += f" ({min(worst):.1f}-{max(worst):.1f})"
        rows.append([arm, str(len(seeds)), *cells.values()])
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


def _number(value: float, name: str) -> str:
    decimals = {"worst": 1, "mtp_worst": 1, "minvio": 3, "loss": 3}.get(name, 2)
    return "-" if math.isnan(value) else f"{value:.{decimals}f}"


def _table(rows: Iterable[list[str]]) -> str:
    """A Markdown table, aligned so that it also reads in a terminal."""
    head, *body = rows
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    lines = (head, ["-" * width for width in widths], *body)
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in lines)
