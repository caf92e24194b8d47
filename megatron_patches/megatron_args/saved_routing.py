"""The router settings that a job goes on from: those of its checkpoint, or of its own run."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing

from megatron_patches.checkpoint import find, resharding, verify
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN
from megatron_patches.megatron_args.flags import Flags, default_of, plain
from megatron_patches.megatron_args.router_flags import (
    BIAS,
    COEFFICIENT,
    INHERITED,
    KIND,
    MODEL_FLAGS,
    PRE_SOFTMAX,
    SCORES,
    SEQUENCE_LOSS,
    TOPK,
    Values,
    has_bias,
    losses,
)
from megatron_patches.runs.folder import CHECKPOINTS, FLAG

#: In run.json: the fixed arguments that `settings` leaves out, and the flags that the user has set.
UNLISTED, GIVEN = "unlisted_flags", "given_flags"
#: They belong to a job and not to its model, so a change is said and not undone.
_OF_THE_JOB = ("moe_z_loss_coeff", "moe_input_jitter_eps", "moe_expert_capacity_factor")
DTYPE = "moe_router_dtype"
_HALVES = ("bf16", "fp16")
_READ = (*INHERITED, *_OF_THE_JOB, DTYPE, *_HALVES, "moe_router_quantile_balancing_estimation_scope")


def of_checkpoint(checkpoint: Path) -> Flags | None:
    """Its router flags: none for a dense model, and None if it does not tell."""
    with contextlib.suppress(OSError):
        return _read(checkpoint, checkpoint.stat().st_mtime_ns)
    return None


def for_training(folder: Path, user: Flags, flags: Flags) -> Flags:
    """What a job of `idbal train` inherits. `flags` have `load` and `pretrained_checkpoint` as Megatron's.

    A run that has saved goes by its own record, since its source may be gone.
    """
    if (folder / RUN.file).exists() and find.newest_first(folder / CHECKPOINTS):
        return _inherited_by_run(RUN.read(folder), user)
    roots = (Path(flags[name]) for name in ("load", "pretrained_checkpoint") if flags.get(name))
    source = next(filter(None, (find.pointed_at(root, flags.get("ckpt_step")) for root in roots)), None)
    saved = of_checkpoint(source) if source else {}
    # A checkpoint that is not whole is refused for that, later.
    if source and saved is None and not user.get(SCORES) and verify.quick_damage(source, False) is None:
        raise UserError(
            f"{source} does not record how its routers score. Set megatron.{SCORES}, and any other "
            "router flag that it was trained with."
        )
    return saved or {}


def kept_precision(saved: Values, user: Flags, flags: Flags) -> Flags:
    """No router dtype, if the routers were trained on half-precision logits and this job has those too.

    With fp32 logits some tokens would choose other experts, and the job would not start at its own loss.
    """
    is_same_half = any(saved.get(name) and flags.get(name) for name in _HALVES)
    return {DTYPE: None} if is_same_half and not saved.get(DTYPE) and DTYPE not in user else {}


def differences(saved: Values, now: Values) -> list[str]:
    """Each router setting in which a job differs from the checkpoint that it starts from."""
    before, after = dict(_effects(saved)), dict(_effects(now))
    return [
        f"{name} {before[name]} -> {value}"
        for name, value in after.items()
        if before[name] != value and (name, value) != (BIAS, True)  # a new bias starts at zero
    ]


def _effects(values: Values) -> Iterator[tuple[str, Any]]:
    """The settings, with one spelling for each behaviour."""
    yield from ((name, values.get(name) or None) for name in (*MODEL_FLAGS, *_OF_THE_JOB))
    yield PRE_SOFTMAX, bool(values.get(PRE_SOFTMAX)) and values.get(SCORES) == "softmax"
    yield "moe_router_topk_scaling_factor", values.get("moe_router_topk_scaling_factor") or 1.0
    yield DTYPE, values.get(DTYPE) or next(filter(values.get, _HALVES), "fp32")
    yield BIAS, has_bias(values)
    terms = losses(values)
    yield from ((kind, terms.get(kind, 0.0)) for kind in (SEQUENCE_LOSS, "aux_loss", "global_aux_loss"))


def _inherited_by_run(info: dict[str, Any], user: Flags) -> Flags:
    """What the run has, without the flags that its user has set before and now leaves out."""
    if not info["settings"].get("started_from") or info.get(GIVEN) is None:
        return {}
    recorded = info[UNLISTED] | {key.removeprefix(FLAG): value for key, value in info["settings"].items()}
    dropped = set(info[GIVEN]) - user.keys()
    if dropped & {KIND, COEFFICIENT}:
        dropped |= {KIND, COEFFICIENT}
    names = INHERITED if DTYPE in dropped else (*INHERITED, DTYPE, *_HALVES)
    return {name: recorded[name] for name in names if name in recorded and name not in dropped}


@functools.cache
def _read(checkpoint: Path, changed: int) -> Flags | None:
    for describe in (_model_config, _arguments):
        with contextlib.suppress(Exception):  # reading a cut file can raise nearly anything
            values = describe(checkpoint)
            if values[TOPK] is not None:
                is_dense = not (values.get("num_moe_experts") or values.get("num_experts"))
                return {} if is_dense else {name: plain(values.get(name, default_of(name))) for name in _READ}
    return None


def _model_config(checkpoint: Path) -> Values:
    model = resharding.saved_config(checkpoint)["model"]
    values = model.get("transformer", model)
    return values if SCORES in values else {}


def _arguments(checkpoint: Path) -> Values:
    """An older Megatron saved only these."""
    return vars(dist_checkpointing.load_common_state_dict(str(checkpoint))["args"])
