"""The self-contained HTML report: its data, set into the package's template, style and script."""

import base64
import html
import json
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from megatron_patches.metrics.signals import Array, load_over_mean
from megatron_patches.metrics.thinning import bucket_starts
from megatron_patches.report import SIGNATURE
from megatron_patches.report.comparison import Comparison, Member, median_and_range
from megatron_patches.report.curves import CHARTS, FLOOR, Chart, Curve, curves
from megatron_patches.report.table import Table

HEAT_MAP_BUCKETS = 400
#: How many of a run's kept steps get a map of the experts' loads.
LOAD_FRAMES = 6
#: A heat map's cell is a byte: 0 for zero, and otherwise 128 + LEVELS_AN_OCTAVE * log2(value).
LEVELS_AN_OCTAVE = 12


def render_page(comparison: Comparison, table: Table) -> str:
    settings = comparison.settings
    data = {
        "window": [comparison.first, comparison.last],
        "settings": [{"name": s.name, "colour": s.colour, "seeds": len(s.members)} for s in settings],
        "floors": [_curve(curves(setting, FLOOR)["model"], 1) for setting in settings],
        "charts": [found for chart in CHARTS if (found := _chart(comparison, chart))],
        "profiles": _profiles(comparison),
        "levelsAnOctave": LEVELS_AN_OCTAVE,
        "maps": [_maps(member, i) for i, setting in enumerate(settings) for member in setting.members],
    }
    assets = files(__package__)
    return Template((assets / "page.html").read_text("utf-8")).substitute(
        signature=SIGNATURE,
        style=(assets / "page.css").read_text("utf-8"),
        script="\n".join((assets / name).read_text("utf-8") for name in ("charts.js", "page.js")),
        # Without a "<", no name can close the script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        window=comparison.window,
        notes="".join(f"<li>{html.escape(note)}</li>" for note in comparison.notes()),
        table=table.html(),
        differences=_differences(comparison),
    )


def _chart(comparison: Comparison, chart: Chart) -> dict[str, Any] | None:
    series = [
        {
            part: _curve(curve, len(setting.members))
            for part, curve in curves(setting, chart).items()
            if (curve.low != chart.idle).any() or (curve.high != chart.idle).any()
        }
        for setting in comparison.settings
    ]
    return chart._asdict() | {"series": series} if any(series) else None


def _curve(curve: Curve, seeds: int) -> dict[str, Any]:
    points: dict[str, Any] = {"x": curve.steps.tolist(), "y": _rounded(curve.middle)}
    if seeds > 1:
        points |= {"low": _rounded(curve.low), "high": _rounded(curve.high)}
    if curve.trend:
        points["trend"] = {"x": curve.trend[0].round(1).tolist(), "y": _rounded(curve.trend[1])}
    return points


def _rounded(values: Array) -> list[float]:
    """Round to five significant digits."""
    values = values.astype(np.float64)
    scale = 10.0 ** (4 - np.floor(np.log10(np.abs(np.where(values == 0, 1, values)))))
    return (np.round(values * scale) / scale).tolist()


def _profiles(comparison: Comparison) -> dict[str, Any]:
    """The table's figures for each router alone. Models of any depth share the axis."""
    places = {
        (bool(is_mtp), int(layer), name)
        for run in (member.run for member in comparison.members)
        for is_mtp, layer, name in zip(run.is_mtp, run.layers, run.router_names, strict=True)
    }
    names = [name for *_, name in sorted(places)]
    final = comparison.final
    figures = {
        "MaxVio, Avg": lambda records: records["maxvio"].mean(0, dtype=float),
        "MaxVio, Worst": lambda records: records["maxvio"].max(0),
        f"MaxVio, last {final:,}": lambda records: records["maxvio"][-final:].mean(0, dtype=float),
        "MinVio, Avg": lambda records: records["minvio"].mean(0, dtype=float),
    }
    charts = []
    for title, figure in figures.items():
        series = []
        for setting in comparison.settings:
            rows = np.array([names.index(name) for name in setting.members[0].run.router_names])
            band = median_and_range(figure(member.records) for member in setting.members)
            series.append({"model": _curve(Curve(rows, *band, None), len(setting.members))})
        charts.append({"title": title, "log": title.startswith("MaxVio"), "series": series})
    return {"routers": names, "charts": charts}


def _maps(member: Member, setting: int) -> dict[str, Any]:
    records, loads = member.records, member.loads
    starts = bucket_starts(len(records), HEAT_MAP_BUCKETS)
    frames = np.unique(np.linspace(0, len(loads) - 1, LOAD_FRAMES).round().astype(int)) if len(loads) else ()
    return {
        "name": member.name,
        "setting": setting,
        "routers": member.run.router_names,
        "experts": member.run.info["experts"],
        "edges": [*records["step"][starts].tolist(), int(records["step"][-1]) + 1],
        "maxvio": _cells(np.maximum.reduceat(np.ascontiguousarray(records["maxvio"]), starts).T),
        "loads": [
            {"step": int(loads["step"][i]), "cells": _cells(load_over_mean(loads["counts"][i]))}
            for i in frames
        ],
    }


def _cells(values: Array) -> str:
    levels = (128 + LEVELS_AN_OCTAVE * np.log2(np.maximum(values, 1e-30))).round().clip(1, 255)
    return base64.b64encode(np.where(values > 0, levels, 0).astype(np.uint8).tobytes()).decode()


def _differences(comparison: Comparison) -> str:
    differences = comparison.differences()
    if not differences:
        return '<tr><td class="text">None.</td></tr>'
    rows = {"": [setting.name for setting in comparison.settings]} | differences
    return "\n".join(
        "<tr>{}</tr>".format(
            "".join(
                '<{0} class="text">{1}</{0}>'.format("td" if key else "th", html.escape(cell))
                for cell in (key, *cells)
            )
        )
        for key, cells in rows.items()
    )
