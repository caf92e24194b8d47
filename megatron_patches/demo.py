"""`idbal demo`: train `tiny` with five balancers, side by side, and compare the runs."""

from collections.abc import Sequence
from pathlib import Path

from megatron_patches.local_runner import Training, train_all
from megatron_patches.report.command import compare_runs, require_replaceable

BALANCERS = ("aux_loss", "sign", "quantile", "id", "adaptive")


def run_demo(out: Path, config: str = "tiny", balancers: Sequence[str] = BALANCERS) -> None:
    """Train the runs that are missing or stopped, and compare all of them."""
    report, plot = out / "report.html", out / "maxvio.png"
    for path in (report, plot):
        require_replaceable(path)
    trainings = [Training(name, [config, f"balancer={name}"], out / name) for name in balancers]
    train_all(trainings)
    compare_runs([training.folder for training in trainings], report, plot=plot)
