"""`idbal compare`: print the paper's table, and write the report."""

import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_patches.errors import UserError
from megatron_patches.formats import write_atomically
from megatron_patches.report import SIGNATURE
from megatron_patches.report.comparison import Comparison
from megatron_patches.report.page import render_page
from megatron_patches.report.table import Table


def compare_runs(runs: Sequence[Path], out: Path, format: str = "text", plot: Path | None = None) -> None:
    """Print the table and write the report. With csv or markdown, stdout holds only the table."""
    require_replaceable(out)
    if plot is not None:
        if plot.suffix.lower() not in (".png", ".svg"):
            raise UserError(f"--plot {plot} must end in .png or .svg.")
        if plot.resolve() == out.resolve():
            raise UserError("--plot and --out name the same file.")
        require_replaceable(plot)
    comparison = Comparison(runs)
    table = Table(comparison)
    # The files first: a reader such as `head` can end this process while it prints.
    _write(out, render_page(comparison, table).encode())
    if plot is not None:
        from megatron_patches.report.plot import render_plot

        _write(plot, render_plot(comparison, plot.suffix.lower()[1:]))

    print({"text": table.text, "csv": table.csv, "markdown": table.markdown}[format](), flush=True)
    notes = comparison.notes()
    if others := [key for key in comparison.differences() if key.split(".")[0] != "balancer"]:
        notes.append(f"The runs also differ in {', '.join(others)}.")
    notes += [f"{kind}: {path.absolute()}" for kind, path in (("Report", out), ("Plot", plot)) if path]
    print("", *notes, sep="\n", file=sys.stdout if format == "text" else sys.stderr)


def require_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(2048)
        if not start or SIGNATURE.encode() in start:
            return
    raise UserError(f"{path} exists, and `idbal compare` did not write it. Remove it or choose another name.")


def _write(path: Path, data: bytes) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
