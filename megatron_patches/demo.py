"""`idbal demo`: train `tiny` with each balancer, side by side, and compare the runs."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich import progress
from rich.console import Console

from megatron_patches.errors import UserError
from megatron_patches.processes import die_with_parent
from megatron_patches.progress import PLAIN_LINE_SECONDS
from megatron_patches.runs.compare import compare_runs, require_replaceable
from megatron_patches.runs.store import FINISHED_FILE, load_run
from megatron_patches.runs.summary import describe_step

BALANCERS = ("aux_loss", "sign", "quantile", "id")
#: `tiny`'s matrices are too small for more.
MAX_THREADS = 4
#: How long an interrupted run gets to save its checkpoint.
STOP_SECONDS = 15


def run_demo(out: Path, config: str = "tiny", balancers: Sequence[str] = BALANCERS) -> None:
    """Finished runs are kept and stopped ones resume, so the same call always ends with the report."""
    report, plot = out / "report.html", out / "maxvio.png"
    for path in (report, plot):
        require_replaceable(path)
    trainings = [Training(config, balancer, out / balancer) for balancer in balancers]
    if waiting := [training for training in trainings if not training.is_finished]:
        cores = _usable_cores()
        at_once = min(cores, len(waiting))
        print(f"Training {config} with {', '.join(t.balancer for t in waiting)}; {at_once} at a time.")
        sys.stdout.flush()
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            _train(waiting, at_once, threads=min(cores // at_once, MAX_THREADS))
        except KeyboardInterrupt:
            print("\nStopping. The same command goes on from here.", file=sys.stderr)
            sys.exit(130)
        finally:
            _stop([training.process for training in waiting if training.process])
            signal.signal(signal.SIGTERM, previous)
        print()
    compare_runs([training.folder for training in trainings], report, plot=plot)


class Training:
    """One `idbal train`, followed through its run folder and its output."""

    def __init__(self, config: str, balancer: str, folder: Path) -> None:
        self.config, self.balancer, self.folder = config, balancer, folder
        self.process: subprocess.Popen[bytes] | None = None
        self._lines_seen = 0

    @property
    def is_finished(self) -> bool:
        return (self.folder / FINISHED_FILE).exists()

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, threads: int) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        overrides = (f"balancer={self.balancer}", f"run.dir={self.folder.absolute()}")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "megatron_patches", "train", self.config, *overrides],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env={"OMP_NUM_THREADS": str(threads)} | dict(os.environ),
            # Ctrl-C then reaches only the demo, which lets each run save before it stops.
            start_new_session=True,
            preexec_fn=die_with_parent,
        )

    def news(self) -> list[str]:
        """What it has said since the last call, other than progress. Raises the cause if it has failed."""
        if self.process is None:
            return []
        code, file = self.process.poll(), self._output.fileno()
        *lines, rest = os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace").split("\n")
        lines = [line for line in lines if not line.startswith(("step ", "Finished "))]
        if code is not None and (code or not self.is_finished):
            ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else "did not finish"
            raise UserError("\n".join([f"The {self.balancer} run {ending}:", *lines[-30:], rest]).rstrip())
        new, self._lines_seen = lines[self._lines_seen :], len(lines)
        return new

    def status(self) -> tuple[float, str]:
        """The share that is done, and a line about it."""
        if self.process is None:
            return 0, "waiting"
        with suppress(UserError, IndexError):  # before its first step
            run = load_run(self.folder)
            record, last_step = run.records[-1], run.info["layout"]["megatron.train_iters"]
            return record["step"] / last_step, describe_step(record, run.is_mtp, last_step)
        return 0, "starting"


def _train(trainings: list[Training], at_once: int, threads: int) -> None:
    console, printed_at = Console(markup=False, highlight=False, emoji=False, soft_wrap=True), -math.inf
    columns = ("{task.description}", progress.BarColumn(bar_width=16), "{task.fields[line]}")
    # No refresh thread: this process forks.
    with progress.Progress(
        *columns, console=console, auto_refresh=False, disable=not console.is_interactive
    ) as bars:
        tasks = [bars.add_task(training.balancer, total=1, line="") for training in trainings]
        while True:
            running = sum(training.is_running for training in trainings)
            for training, task in zip(trainings, tasks, strict=True):
                for line in training.news():
                    console.print(f"{training.balancer}: {line}")
                done, line = training.status()
                bars.update(task, completed=done, line=line)
            bars.refresh()
            if bars.disable and running and time.monotonic() - printed_at >= PLAIN_LINE_SECONDS:
                printed_at = time.monotonic()
                for training in filter(lambda training: training.is_running, trainings):
                    console.print(f"{training.balancer}: {training.status()[1]}")
            waiting = [training for training in trainings if training.process is None]
            if not running and not waiting:
                return
            for training in waiting[: at_once - running]:
                training.start(threads)
            time.sleep(0.5)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """On SIGTERM a run saves and stops. A second Ctrl-C does not wait for that."""
    running = [process for process in processes if process.poll() is None]
    with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
        for process in running:
            process.terminate()
        for process in running:
            process.wait(STOP_SECONDS)
    for process in running:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _usable_cores() -> int:
    """A container sees all of its host's cores, even when its quota covers only a few."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no cgroup, or the quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
