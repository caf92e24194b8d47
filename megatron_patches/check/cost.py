"""What the run will cost, from the real model's first job: memory, time and disk."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from megatron_patches.check import scratch
from megatron_patches.check.lines import OK, Line, duration, figure, name_ranks, size, verdict
from megatron_patches.check.real_model import WARM_STEPS, Record
from megatron_patches.check.survey import Survey
from megatron_patches.checkpoint import find
from megatron_patches.metrics.throughput import peak_tflops, throughput
from megatron_patches.runs.folder import CHECKPOINTS

#: The share of its memory beyond which a rank has no room for a step that is less even than the first few.
FULL = 0.95


def step_seconds(records: Sequence[Record]) -> float:
    """From one step's start to the next one's, after the first steps and without the save."""
    steps, saved = records[-1].steps, records[-1].saved_step
    timed = [number for number in list(steps)[WARM_STEPS:-1] if number != saved]
    return median(steps[number + 1].began - steps[number].began for number in timed)


def memory(records: Sequence[Record], hosts: Sequence[str]) -> Line:
    rank, record = max(enumerate(records), key=lambda entry: entry[1].memory / entry[1].capacity)
    cache = f" ({size(record.reserved)} with torch's cache)" if record.reserved else ""
    peak = f"at most {size(record.memory)}{cache} of {size(record.capacity)}, for {name_ranks([rank], hosts)}"
    advice = "Uneven loads will need more: lower megatron.micro_batch_size, or see `idbal plan`"
    return verdict("memory", [f"{peak}. {advice}."] * (record.memory > FULL * record.capacity), peak)


def speed(records: Sequence[Record], gpu: str | None) -> Line:
    *_, step, following = records[-1].steps.values()
    seconds = step_seconds(records)
    rate = throughput(step.tokens, following.operations - step.operations, seconds, len(records), gpu)
    if rate.mfu is not None:
        mfu = f"MFU {rate.mfu:.1%} of {peak_tflops(gpu):,} TFLOP/s"
    else:
        mfu = f"no MFU: the peak of {gpu or 'a CPU'} is not known"
    detail = f"{figure(rate.tokens_per_second)} tokens/s, {duration(seconds)} a step"
    return Line("speed", OK, f"{detail}, {figure(rate.tflops)} TFLOP/s a rank; {mfu}")


def save(records: Sequence[Record], survey: Survey, job: Path) -> Line:
    """Also whether the run's checkpoints will fit on its disk."""
    checkpoint = find.at_step(job / CHECKPOINTS, records[-1].saved_step)
    if reason := records[-1].damage:
        return verdict("save", [f"the checkpoint is not whole: {reason}"], "")
    written = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    disk = scratch.nearest_folder(survey.run)
    free = shutil.disk_usage(disk).free + written * (disk.stat().st_dev == job.stat().st_dev)
    wait = max(record.save_wait for record in records)
    whole = max([wait, *(record.save for record in records if not math.isnan(record.save))])
    took = f"{size(written)} in {duration(whole)}" + f", of which training waits {duration(wait)}" * (
        whole > wait
    )
    count = survey.remaining.checkpoints
    room = f"the run keeps up to {count:,} more, {size(count * written)}, and {size(free)} are free"
    advice = "Make room, or raise megatron.save_retain_interval"
    return verdict("save", [f"{took}; {room}. {advice}."] * (count * written > free), f"{took}; {room}")


def whole_run(records: Sequence[Record], survey: Survey) -> Line:
    left, step = survey.remaining, next(iter(records[-1].steps.values()))
    training = left.tokens / step.tokens * step_seconds(records)
    saving = left.saves * max(record.save_wait for record in records)
    validating = left.validations * max(record.validation for record in records)
    seconds = training + saving + validating
    hours = f"{figure(seconds * len(records) / 3600)} {'GPU' if survey.gpu else 'rank'}-hours"
    parts = [
        f"{left.steps:,} steps ({left.tokens:,} tokens) {duration(training)}",
        f"{left.saves:,} save{'s' * (left.saves != 1)} {duration(saving)}",
        *[f"{left.validations:,} validation{'s' * (left.validations != 1)} {duration(validating)}"]
        * bool(validating),
    ]
    return Line("whole run", OK, f"{hours}, or {duration(seconds)}: {', '.join(parts)}")
