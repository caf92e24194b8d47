"""The real model's two jobs. One steps, saves and steps on; the other resumes, and repeats those steps."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megatron_patches.check.lines import Line, duration, listed, name_ranks, verdict
from megatron_patches.check.survey import Survey
from megatron_patches.checkpoint import find, verify
from megatron_patches.config import Config
from megatron_patches.runs.folder import CHECKPOINTS
from megatron_patches.train.launch import train

#: Counted from where the first job starts. The first step compiles, and the second starts the overlaps.
WARM_STEPS, SAVED_STEP, LAST_STEP = 2, 5, 7
#: The relative errors allowed in a repeated step's loss and gradient norm. A GPU adds in no fixed order.
REPEAT_TOLERANCES = {"CPU": (1e-6, 1e-5), "GPU": (2e-3, 5e-2)}


@dataclass
class StepRecord:
    began: float
    ended: float = math.nan
    #: The global batch's tokens, with pads; and Megatron's count of operations before this step.
    tokens: int = 0
    operations: float = 0
    #: Of the tokens that this rank was fed: the pads, if it is the one to count them, and a checksum.
    pads: int = 0
    data: int = 0
    loss: float | None = None
    grad_norm: float | None = None
    skipped: bool = False
    #: By the router's row, a hash of its bias after the step.
    biases: dict[int, str] = field(default_factory=dict)


@dataclass
class Record:
    """What one rank saw of a job."""

    steps: dict[int, StepRecord] = field(default_factory=dict)
    #: The step that is saved, and the state after it: for each part, the norms of its tensors.
    saved_step: int = 0
    state: dict[str, list[float]] = field(default_factory=dict)
    #: On the last rank: why the checkpoint of that step is not whole.
    damage: str | None = None
    #: Whether a checkpoint holds the state exactly.
    is_exact: bool = True
    #: For each row of the counts, how often a token passes that router; and whether the data can have pads.
    passes: list[int] = field(default_factory=list)
    has_pads: bool = False
    #: Seconds: building and loading the model; how long training waits for a save, and until it is whole.
    setup: float = math.nan
    save_wait: float = math.nan
    save: float = math.nan
    #: What one of the run's validations will take.
    validation: float = 0
    #: Bytes: the most in use, the same with what torch's allocator keeps free, and what the rank can have.
    memory: int = 0
    reserved: int | None = None
    capacity: int = 0


def run_job(config: Config, resumes: bool, tell: Callable[[str], None]) -> Record:
    record = Record()

    def callbacks() -> list[Any]:
        from megatron_patches.check.run_probe import RunProbe

        return [RunProbe(tell, record, resumes)]

    train(config, callbacks)
    if not resumes and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        # Not in the parent: reading an index imports Megatron, and no fork could use CUDA after that.
        record.damage = verify.quick_damage(
            find.at_step(Path(config.run.dir, CHECKPOINTS), record.saved_step)
        )
    return record


def judge_steps(records: Sequence[Record]) -> Line:
    steps = records[-1].steps
    losses = [math.nan if step.loss is None else step.loss for step in steps.values()]
    faults = [f"the job stopped after {len(steps)} of {LAST_STEP} steps"] * (len(steps) < LAST_STEP)
    faults += [
        f"the loss is {loss} at step {n}"
        for n, loss in zip(steps, losses, strict=True)
        if not math.isfinite(loss)
    ]
    if all(step.skipped for step in steps.values()):
        faults.append("every step was skipped, as its gradient was not finite")
    if faults:
        return verdict("steps", faults, "")
    first, skipped = steps[min(steps)], sum(step.skipped for step in steps.values())
    detail = f"{len(steps)} steps, loss {losses[0]:.3f} to {losses[-1]:.3f}"
    detail += f", {skipped} skipped while the loss scale falls" * bool(skipped)
    return verdict("steps", [], f"{detail}; the first took {duration(first.ended - first.began)}")


def judge_resume(pairs: Sequence[tuple[Record, Record]], survey: Survey, hosts: Sequence[str]) -> Line:
    """`pairs` are each rank's first job and its resumed one."""
    whole, resumed = pairs[-1]
    steps = [number for number in whole.steps if number > whole.saved_step]
    if list(resumed.steps) != steps:
        took = listed(list(map(str, resumed.steps)), most=LAST_STEP)
        return verdict("resume", [f"after the save at step {whole.saved_step} it took steps {took}"], "")
    faults = []
    for part in whole.state:
        if ranks := [rank for rank, pair in enumerate(pairs) if not _same_state(part, *pair)]:
            faults.append(f"{part}: not as they were saved, for {name_ranks(ranks, hosts)}")
    other_data = [
        rank for rank, (a, b) in enumerate(pairs) if any(a.steps[n].data != b.steps[n].data for n in steps)
    ]
    if other_data:
        faults.append(f"it reads other tokens, for {name_ranks(other_data, hosts)}")
    worst = 0.0
    for name, limit in zip(
        ("loss", "grad_norm"), REPEAT_TOLERANCES["GPU" if survey.gpu else "CPU"], strict=True
    ):
        for number in steps:
            before, after = (getattr(job.steps[number], name) or 0.0 for job in (whole, resumed))
            error = abs(after - before) / (abs(before) or 1)
            worst = max(worst, error)
            if not error <= limit:
                faults.append(f"{name} at step {number} is {after:.7g}, but {before:.7g} without a resume")
    repeat = f"within {worst:.0e}" if worst else "exactly"
    detail = (
        f"weights, optimizer, balancer and data go on as saved; "
        f"steps {steps[0]}-{steps[-1]} repeat {repeat}; "
        f"building and loading took {duration(max(job.setup for _, job in pairs))}"
    )
    return verdict("resume", faults, detail)


def _same_state(part: str, whole: Record, resumed: Record) -> bool:
    before, after = whole.state[part], resumed.state[part]
    return len(before) == len(after) and np.allclose(after, before, 1e-6 if whole.is_exact else 5e-2, atol=0)
