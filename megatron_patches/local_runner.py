"""Run many small trainings side by side on one machine, each as an `idbal train` of its own."""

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

from megatron_patches.compat.patch import require_supported_megatron_installed
from megatron_patches.errors import UserError
from megatron_patches.metrics.summary import describe_step
from megatron_patches.processes import die_with_parent
from megatron_patches.progress import PLAIN_LINE_SECONDS
from megatron_patches.runs.store import FINISHED_FILE, load_run

#: `tiny`'s matrices are too small for more.
MAX_THREADS = 4
#: A run of the study takes about 3 GB of a GPU, so this many fit most cards.
RUNS_A_GPU = 8
#: How long an interrupted run gets to save its checkpoint.
STOP_SECONDS = 15


class Training:
    """One `idbal train`, followed through its run folder and its output."""

    #: What `python -m` runs.
    module: Sequence[str] = ("megatron_patches", "train")

    def __init__(
        self, name: str, arguments: list[str], folder: Path, after: "Training | None" = None
    ) -> None:
        """`arguments` are its config and overrides. It waits for the training `after` to finish."""
        self.name, self.arguments, self.folder, self.after = name, arguments, folder, after
        self.process: subprocess.Popen[bytes] | None = None
        self._lines_seen = 0

    @property
    def is_finished(self) -> bool:
        return (self.folder / FINISHED_FILE).exists()

    def start(self, environment: dict[str, str]) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                *self.module,
                *self.arguments,
                f"run.dir={self.folder.absolute()}",
            ],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env=environment,
            # Ctrl-C then reaches only this process, which lets each run save before it stops.
            start_new_session=True,
            preexec_fn=die_with_parent,
        )

    def news(self) -> tuple[list[str], bool]:
        """What it has said since the last call, other than progress, and whether it has ended.

        Raises the cause if it has failed.
        """
        assert self.process is not None
        code, file = self.process.poll(), self._output.fileno()
        *lines, rest = os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace").split("\n")
        lines = [line for line in lines if not line.startswith(("step ", "Finished "))]
        if code is not None and (code or not self.is_finished):
            ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else "did not finish"
            raise UserError("\n".join([f"The {self.name} run {ending}:", *lines[-30:], rest]).rstrip())
        if code is not None:
            self._output.close()
        new, self._lines_seen = lines[self._lines_seen :], len(lines)
        return new, code is not None

    def status(self) -> tuple[float, str]:
        """The share that is done, and a line about it."""
        with suppress(UserError, IndexError):  # before its first step
            run = load_run(self.folder)
            record, last_step = run.records[-1], run.info["layout"]["megatron.train_iters"]
            return record["step"] / last_step, describe_step(record, run.is_mtp, last_step)
        return 0, "starting"


def train_all(
    trainings: Sequence[Training],
    at_once: int | None = None,
    gpus: Sequence[str] = (),
    keep_going: bool = False,
) -> None:
    """Train or resume all unfinished runs. By default a run has a core; `gpus` are shared out.

    A failure stops all runs. With `keep_going`, one that comes after the run's first step is only printed:
    a model that diverges says nothing of the others, but a config that is refused does.
    """
    waiting = [training for training in trainings if not training.is_finished]
    if not waiting:
        return
    require_supported_megatron_installed()
    cores = _usable_cores()
    at_once = min(at_once or min(cores, RUNS_A_GPU * len(gpus) or cores), len(waiting))
    print(f"Training {len(waiting)} of {len(trainings)} runs, {at_once} at a time.", flush=True)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    kernels = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # shared, so that one run compiles
    try:
        environment = {"IDBAL_CACHE_DIR": kernels.name} | dict(os.environ)
        _train(list(waiting), at_once, cores, gpus, keep_going, environment)
    except KeyboardInterrupt:
        print("\nStopping. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    finally:
        _stop([training.process for training in waiting if training.process])
        kernels.cleanup()
        signal.signal(signal.SIGTERM, previous)
    print()


def _train(
    waiting: list[Training],
    at_once: int,
    cores: int,
    gpus: Sequence[str],
    keep_going: bool,
    environment: dict[str, str],
) -> None:
    console, printed_at = Console(markup=False, highlight=False, emoji=False, soft_wrap=True), -math.inf
    columns = ("{task.description}", progress.BarColumn(bar_width=16), "{task.fields[line]}")
    running: dict[int, tuple[Training, progress.TaskID]] = {}
    total = len(waiting)
    # No refresh thread: this process forks.
    with progress.Progress(
        *columns, console=console, auto_refresh=False, disable=not console.is_interactive
    ) as bars:
        while (ready := [t for t in waiting if t.after is None or t.after.is_finished]) or running:
            free = [slot for slot in range(at_once) if slot not in running]
            # Runs that start with no others left to come may have the spare cores.
            threads = max(1, min(cores // min(at_once, len(waiting) + len(running)), MAX_THREADS))
            for slot, training in zip(free, ready, strict=False):
                gpu = {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                training.start({"OMP_NUM_THREADS": str(threads)} | environment | gpu)
                waiting.remove(training)
                running[slot] = training, bars.add_task(training.name, total=1, line="")
            time.sleep(0.5)
            is_due = bars.disable and time.monotonic() - printed_at >= PLAIN_LINE_SECONDS
            printed_at = time.monotonic() if is_due else printed_at
            for slot, (training, task) in list(running.items()):
                done, line = training.status()
                try:
                    news, has_ended = training.news()
                except UserError as failure:
                    if not (keep_going and training.status()[0]):
                        raise
                    news, has_ended = [str(failure)], True
                bars.update(task, completed=done, line=line)
                if has_ended:
                    del running[slot]
                    bars.remove_task(task)
                    ending = "finished" if training.is_finished else "failed"
                    line = f"{ending} ({total - len(waiting) - len(running)} of {total})"
                for said in news + [line] * (has_ended or is_due):
                    console.print(f"{training.name}: {said}")
            bars.refresh()


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Ask the runs to save and stop, and wait for them unless Ctrl-C comes again."""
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
    """The cores that this process may use. A container sees all of its host's, whatever its quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no cgroup, or the quota is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
