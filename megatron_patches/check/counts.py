"""Whether the recorded counts add up to the batch's assignments, and all ranks hold the recorded biases."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_patches.check.lines import DOES_NOT_APPLY, Line, name_ranks, verdict
from megatron_patches.check.real_model import Record
from megatron_patches.runs.store import Run


def bias_hash(bias_E: NDArray[Any]) -> str:
    return hashlib.sha256(np.ascontiguousarray(bias_E, np.float32)).hexdigest()[:16]


def judge_counts(records: Sequence[Record], run: Run) -> Line:
    """The expected sum comes from the batch size and the loader's pads, and not from any router."""
    topk, has_pads, faults = run.info["topk"], any(record.has_pads for record in records), []
    sums_SR = dict(zip(run.kept_steps.tolist(), run.counts.sum(-1).tolist(), strict=True))
    tokens = 0
    for number, step in records[0].steps.items():
        tokens = step.tokens - sum(record.steps[number].pads for record in records)
        if number not in sums_SR:
            faults.append(f"step {number} has no counts")
            continue
        routers = zip(run.router_names, run.is_mtp, records[0].passes, sums_SR[number], strict=True)
        for name, is_mtp, passes, counted in routers:
            expected = tokens * topk * passes
            # With pads, an MTP router also leaves out the ends of sequences and documents.
            fits = (
                0 < counted <= expected and counted % topk == 0
                if is_mtp and has_pads
                else counted == expected
            )
            if not fits:
                faults.append(
                    f"{name} counts {counted:,} at step {number}; {tokens * passes:,} tokens x top-{topk} "
                    f"are {expected:,}"
                )
    what = "tokens that are not pads" if has_pads else "tokens"
    detail = f"each of {len(run.is_mtp)} routers counts {tokens:,} {what} x top-{topk} in a step"
    return verdict("counts", faults, detail + " (MTP: at most)" * bool(has_pads and run.is_mtp.any()))


def judge_biases(records: Sequence[Record], run: Run, hosts: Sequence[str]) -> Line:
    if not run.info["biased"]:
        return Line("biases", DOES_NOT_APPLY, "this balancer has no bias")
    faults = []
    for row, name in enumerate(run.router_names):
        for number, bias_RE in zip(run.kept_steps.tolist(), run.bias, strict=True):
            held = {rank: record.steps[number].biases.get(row) for rank, record in enumerate(records)}
            recorded = bias_hash(bias_RE[row])
            if odd := [rank for rank, found in held.items() if found not in (None, recorded)]:
                who = name_ranks(odd, hosts)
                faults.append(f"{name}, from step {number}: the bias of {who} is not the run's recorded one")
                break
    detail = (
        f"every copy is the same, bit for bit, after each step; the largest is {abs(run.bias[-1]).max():.2g}"
    )
    return verdict("biases", faults, detail)
