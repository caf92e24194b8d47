"""Compare the loss, the routing and the gradients of our kernels with those of stock Megatron.

The shrunk model takes a step with the config's kernels, saves, and takes another. A second job loads that
checkpoint with `kernels: megatron`, and takes the second step too. Each rank compares its own gradients.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_patches.check.lines import Line, name_ranks, verdict
from megatron_patches.check.survey import Survey
from megatron_patches.config import Config
from megatron_patches.data.indexed import IndexedWriter
from megatron_patches.runs.store import load_run
from megatron_patches.train.launch import train


class Tolerance(NamedTuple):
    """Relative errors: of the loss, and of the gradient of each kind of weight on each rank."""

    loss: float
    gradient: float


TOLERANCES = {
    "fp32": Tolerance(1e-5, 1e-3),
    "tf32": Tolerance(1e-3, 2e-2),
    "bf16": Tolerance(2e-3, 6e-2),
    "fp16": Tolerance(2e-3, 6e-2),
    "fp8": Tolerance(1e-2, 0.25),
    "fp4": Tolerance(2e-2, 0.5),
}
#: A vector's gradient is a sum over all tokens and much of it cancels, so its rounding errors weigh more.
VECTOR_ALLOWANCE = 2
#: A gradient smaller than this share of the rank's whole gradient is measured against that share.
FLOOR = 1e-4
OUTPUTS = "the MoE layers' output"
#: With either, Megatron refuses torch's delta rule.
_NEED_FLA = ("gdn_pre_gated_delta_rule_fusion", "gdn_gated_output_norm_fusion")


@dataclass
class Step:
    """What one rank saw of the second step."""

    #: `OUTPUTS`, and each weight's gradient, by a name that is the same under both kernels.
    tensors: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    vectors: set[str] = field(default_factory=set)
    #: On the last pipeline stage.
    loss: float | None = None


class Difference(NamedTuple):
    losses: tuple[float | None, float | None]
    #: For each kind of weight, the relative error and whether it is a vector.
    gradients: dict[str, tuple[float, bool]]


def write_tokens(prefix: Path, flags: dict[str, Any]) -> None:
    """Random documents over the whole vocabulary, about three to a sample, with some pads (token 1)."""
    length, random = flags["seq_length"], np.random.default_rng(0)
    ends = random.integers(2, max(3, 2 * length // 3), 12 * flags["global_batch_size"]).cumsum()
    tokens = random.integers(2, flags["vocab_size"], ends[-1])
    tokens[random.random(len(tokens)) < 0.05] = 1
    tokens[ends - 1] = 0
    writer = IndexedWriter(prefix, flags["vocab_size"])
    writer.add(tokens, ends)
    writer.finish()


def as_stock(config: Config, fast: Path) -> Config:
    """The job that repeats the second step of the run `fast`. Torch's delta rule stands in for fla's."""
    flags = config.megatron | {"load": str(fast), "no_load_optim": True}
    if flags["gdn_kernel_backend"] == "fla" and not any(map(flags.get, _NEED_FLA)):
        flags["gdn_kernel_backend"] = "torch"
    return replace(config, kernels="megatron", megatron=flags)


def take_step(config: Config, tell: Callable[[str], None]) -> Step:
    step = Step()

    def callbacks() -> list[Any]:
        from megatron_patches.check.gradient_probe import GradientProbe

        return [GradientProbe(tell, step)]

    train(config, callbacks)
    return step


def compare(ours: Step, stock: Step) -> Difference:
    """A kind of weight is the same weight in all of this rank's layers."""
    errors, norms = defaultdict[str, float](float), defaultdict[str, float](float)
    vectors = set(map(_kind, stock.vectors))
    for name in ours.tensors | stock.tensors:
        mine, theirs = ours.tensors.get(name), stock.tensors.get(name)
        if mine is None or theirs is None or mine.shape != theirs.shape:
            errors[_kind(name)] = math.inf
            continue
        errors[_kind(name)] += float(np.square(mine - theirs, dtype=np.float64).sum())
        norms[_kind(name)] += float(np.square(theirs, dtype=np.float64).sum())
    floor = FLOOR**2 * sum(norms[kind] for kind in norms if kind != OUTPUTS) or math.ulp(0)
    relative = {kind: math.sqrt(error / max(norms[kind], floor)) for kind, error in errors.items()}
    return Difference((ours.loss, stock.loss), {kind: (relative[kind], kind in vectors) for kind in relative})


def judge(found: Sequence[Difference], runs: tuple[Path, Path], survey: Survey, hosts: Sequence[str]) -> Line:
    precision = "tf32" if survey.gpu and survey.precision == "fp32" else survey.precision
    allowed, faults = TOLERANCES[precision], []
    ours, stock = (math.nan if loss is None else loss for loss in found[-1].losses)
    if not (loss_error := abs(ours - stock) / abs(stock)) <= allowed.loss:
        faults.append(f"the loss is {ours:.6f}, and Megatron's {stock:.6f} (limit {allowed.loss:.0e} of it)")
    our_counts, stock_counts = (load_run(run).counts[-1] for run in runs)
    if moved := int(np.abs(our_counts - stock_counts).sum()):
        faults.append(f"the routers choose other experts than Megatron's: their counts differ by {moved:,}")
    shares = {
        (kind, rank): (error / limit if math.isfinite(error) else math.inf, error, limit)
        for rank, difference in enumerate(found)
        for kind, (error, is_vector) in difference.gradients.items()
        for limit in [allowed.gradient * (VECTOR_ALLOWANCE if is_vector else 1)]
    }
    worst_first = sorted(shares, key=shares.__getitem__, reverse=True)
    for kind in dict.fromkeys(kind for kind, rank in worst_first if shares[kind, rank][0] > 1):
        ranks = [rank for other, rank in worst_first if other == kind and shares[kind, rank][0] > 1]
        _, error, limit = shares[kind, ranks[0]]
        faults.append(f"{kind} is off by {error:.1e} (limit {limit:.1e}), {name_ranks(ranks, hosts)}")
    _, error, limit = shares[worst_first[0]]
    detail = (
        f"as stock Megatron in {survey.precision}: the same routing, the loss within {loss_error:.1g}, "
        f"every gradient and MoE output within {error:.1e} (limit {limit:.1e})"
    )
    return verdict("fast path", faults, detail)


def _kind(name: str) -> str:
    return (
        name
        if name == OUTPUTS
        else "the gradient of " + re.sub(r"^.*layers\.\d+\.(mtp_model_layer\.)?|^\d+\.", "", name)
    )
