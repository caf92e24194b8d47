"""The paper's table, as text, Markdown, CSV and HTML."""

import csv
import html
import io
import math
import re
from typing import NamedTuple

from megatron_patches.metrics.summary import Summary
from megatron_patches.report.comparison import Comparison, Member, median_and_range

PARTS = {"backbone": "Backbone", "mtp": "MTP"}


class Column(NamedTuple):
    #: The heading in CSV.
    name: str
    #: The key in `Summary.values`.
    key: str
    #: A key of `PARTS`; empty for the whole model.
    part: str
    quantity: str
    statistic: str
    decimals: int = 3


class Table:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.settings = comparison, comparison.settings
        figures = [[self._figures(member) for member in setting.members] for setting in self.settings]
        present = {key for seeds in figures for key in seeds[0]}
        self.columns = [column for column in _columns(comparison.final) if column.key in present]
        #: For each setting, each column's median, lowest and highest value over the seeds.
        self.rows = [
            {c: median_and_range(seed.get(c.key, math.nan) for seed in seeds) for c in self.columns}
            for seeds in figures
        ]
        self.has_seeds = any(len(setting.members) > 1 for setting in self.settings)

    def text(self) -> str:
        """The table for a terminal, with the backbone above MTP so that it fits."""
        blocks: list[str] = []
        for part, title in PARTS.items():
            columns = [c for c in self.columns if c.part == part or (not c.part and not blocks)]
            if not any(column.part for column in columns):
                continue
            lines = [
                [title, "", *(column.quantity for column in columns)],
                ["run", "balancer", *(column.statistic for column in columns)],
            ]
            for setting, row in zip(self.settings, self.rows, strict=True):
                lines.append([setting.name, setting.balancer, *(_number(row[c][0], c) for c in columns)])
                if len(setting.members) > 1:
                    lines.append([f"  {len(setting.members)} seeds", "", *(_range(row, c) for c in columns)])
            blocks.append(_aligned(lines))
        return f"{self.comparison.window}. Lower is better.\n\n" + "\n\n".join(blocks)

    def markdown(self) -> str:
        titles = [f"{'MTP ' * (c.part == 'mtp')}{c.quantity} {c.statistic}" for c in self.columns]
        lines = [
            [f"Run ({self.comparison.window.lower()})", "Balancer", *titles],
            ["---", "---", *["---:"] * len(titles)],
        ]
        for setting, row in zip(self.settings, self.rows, strict=True):
            cells = [_escape_markdown(setting.name), _escape_markdown(setting.balancer)]
            cells += [_number(row[column][0], column) for column in self.columns]
            if len(setting.members) > 1:
                extras = [f"{len(setting.members)} seeds", "", *(_range(row, c) for c in self.columns)]
                cells = [f"{a} ({b})" if b else a for a, b in zip(cells, extras, strict=True)]
            lines.append(cells)
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def csv(self) -> str:
        """The table for programs, with fixed headings and bare numbers."""
        ends = ("", "_min", "_max") if self.has_seeds else ("",)
        out, comparison = io.StringIO(), self.comparison
        writer = csv.writer(out, lineterminator="\n")
        headings = [column.name + end for end in ends for column in self.columns]
        writer.writerow(["run", "balancer", "seeds", "first_step", "last_step", "final_steps", *headings])
        for setting, row in zip(self.settings, self.rows, strict=True):
            values = [row[column][end] for end in range(len(ends)) for column in self.columns]
            writer.writerow(
                [
                    *map(_escape_formula, (setting.name, setting.balancer)),
                    *(len(setting.members), comparison.first, comparison.last, comparison.final),
                    *("" if math.isnan(value) else f"{value:.7g}" for value in values),
                ]
            )
        return out.getvalue().removesuffix("\n")

    def html(self) -> str:
        parts = [column.part for column in self.columns]
        above = "".join(
            f'<th colspan="{parts.count(part)}" class="part">{PARTS.get(part, "")}</th>'
            for part in dict.fromkeys(parts)
        )
        titles = "".join(f"<th>{c.quantity}<small>{c.statistic}</small></th>" for c in self.columns)
        lines = [
            f'<tr><th colspan="2"></th>{above}</tr>',
            f'<tr><th class="text">Run</th><th class="text">Balancer</th>{titles}</tr>',
        ]
        for setting, row in zip(self.settings, self.rows, strict=True):
            seeds = len(setting.members)
            cells = [
                f'<td class="text"><i style="background:{setting.colour}"></i>{html.escape(setting.name)}'
                f"{f'<small>{seeds} seeds</small>' * (seeds > 1)}</td>",
                f'<td class="text">{html.escape(setting.balancer)}</td>',
            ]
            for column in self.columns:
                value = _number(row[column][0], column)
                value = f"<b>{value}</b>" if self._is_best(row[column][0], column) else value
                cells.append(f"<td>{value}{f'<small>{_range(row, column)}</small>' * (seeds > 1)}</td>")
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join(lines)

    def _figures(self, member: Member) -> dict[str, float]:
        summary = Summary(member.run.is_mtp).extend(member.records).values(self.comparison.final)
        return summary | {"floor": float(member.records["maxvio_floor"].mean(dtype=float))}

    def _is_best(self, value: float, column: Column) -> bool:
        others = [row[column][0] for row in self.rows if not math.isnan(row[column][0])]
        return column.key != "floor" and len(set(others)) > 1 and value == min(others)


def _columns(final: int) -> list[Column]:
    last = f"last {final:,}"
    columns = [Column("lm_loss_final", "lm_loss_last1k", "", "LM loss", last, 4)]
    for part in PARTS:
        columns += [
            Column(f"{part}_maxvio_worst", f"{part}/maxvio_worst", part, "MaxVio", "Worst", 2),
            Column(f"{part}_maxvio_avg", f"{part}/maxvio_avg", part, "MaxVio", "Avg"),
            Column(f"{part}_maxvio_final", f"{part}/maxvio_last1k", part, "MaxVio", last),
            *[Column("maxvio_floor", "floor", part, "MaxVio", "floor")] * (part == "backbone"),
            Column(f"{part}_minvio_avg", f"{part}/minvio_avg", part, "MinVio", "Avg"),
            Column(f"{part}_minvio_final", f"{part}/minvio_last1k", part, "MinVio", last),
        ]
    return columns


def _number(value: float, column: Column) -> str:
    return "-" if math.isnan(value) else f"{value:.{column.decimals}f}"


def _range(row: dict[Column, tuple[float, float, float]], column: Column) -> str:
    _, low, high = row[column]
    return f"{_number(low, column)}-{_number(high, column)}" if low < high else ""


def _aligned(lines: list[list[str]]) -> str:
    """Align rows of two columns of text, then numbers."""
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(cells)).rstrip()
        for cells in lines
    )


def _escape_markdown(text: str) -> str:
    # An underscore inside a word marks nothing up.
    return re.sub(r"[\\`*\[\]<>|&~$@:]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])", r"\\\g<0>", text)


def _escape_formula(text: str) -> str:
    """Escape text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
