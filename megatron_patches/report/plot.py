"""The MaxVio curves as an image."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from megatron_patches.report import SIGNATURE
from megatron_patches.report.comparison import Comparison
from megatron_patches.report.curves import FLOOR, MAXVIO, WORST, curves

GREY = "#5b6472"


def render_plot(comparison: Comparison, format: str) -> bytes:
    """Draw the MaxVio curves. `format` is png or svg."""
    figure = Figure(figsize=(10, 3.9), dpi=130, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, chart in zip(panels, (MAXVIO, WORST), strict=True):
        lines = []
        for setting in comparison.settings:
            curve = next(iter(curves(setting, chart).values()))
            marker = "o" if len(curve.steps) == 1 else ""
            axes.fill_between(curve.steps, curve.low, curve.high, color=setting.colour, alpha=0.2, lw=0.8)
            style = {"lw": 0.6, "alpha": 0.45} if curve.trend else {"lw": 1.6, "marker": marker}
            (line,) = axes.plot(curve.steps, curve.middle, color=setting.colour, **style)
            if curve.trend:
                (line,) = axes.plot(*curve.trend, color=setting.colour, lw=1.6)
            lines.append(line)
            floor = curves(setting, FLOOR)["model"]
            (floor_line,) = axes.plot(floor.steps, floor.middle, color=GREY, lw=1, linestyle="--")
    style_panels(panels, [MAXVIO.title, WORST.title])
    names = [setting.name for setting in comparison.settings] + ["sampling floor"]
    return save_figure(figure, [*lines, floor_line], names, format)


def style_panels(panels: Any, titles: list[str]) -> None:
    """Style panels over steps that share one logarithmic axis."""
    for axes, title in zip(panels, titles, strict=True):
        axes.set(yscale="log", xlabel="step", xmargin=0)
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e9ee")
        axes.set_axisbelow(True)
    low, high = panels[0].get_ylim()
    panels[0].yaxis.set_major_locator(LogLocator(subs=(1, 3) if high > 30 * low else (1, 2, 3, 5, 7)))
    panels[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    panels[0].yaxis.set_minor_formatter(NullFormatter())


def save_figure(figure: Figure, lines: list[Any], names: list[str], format: str) -> bytes:
    """Render a figure, with a legend below its panels."""
    legend = figure.legend(lines, names, loc="outside lower center", ncols=6, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format=format, metadata={"Description": SIGNATURE})
    return image.getvalue()
