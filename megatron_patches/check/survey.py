"""The first stage: build the job as `idbal train` does, and describe it for the stages that follow."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_patches.check import links, versions
from megatron_patches.config import Config
from megatron_patches.config.reader import canonical
from megatron_patches.config.schema import WandbSettings
from megatron_patches.errors import UserError
from megatron_patches.hardware import choose_hardware
from megatron_patches.megatron_args.table import OUTPUT_FLAGS
from megatron_patches.train.adapt import adapt_megatron


@dataclass
class Remaining:
    """What the run has yet to do."""

    steps: int
    tokens: int
    saves: int
    validations: int
    #: The most checkpoints that it will add to the disk at one time.
    checkpoints: int


@dataclass
class Survey:
    run: Path
    description: str
    notes: list[str]
    gpu: str | None
    backend: str
    #: fp32, bf16, fp16, fp8 or fp4.
    precision: str
    groups: dict[str, links.Groups]
    remaining: Remaining
    #: The flags of the real model's jobs; None if the config trains nothing.
    real: dict[str, Any] | None
    #: Those of the shrunk model's; None without a fast path.
    shrunk: dict[str, Any] | None


def survey(config: Config, tell: Callable[[str], None]) -> tuple[Survey, dict[str, str | None]] | UserError:
    """The job and this rank's versions, or the error that `idbal train` would give."""
    try:
        tell("looking for GPUs")
        hardware = choose_hardware(config.device, canonical(config.megatron.get("distributed_backend")))
        tell("importing Megatron")
        adapt_megatron(hardware)
        from megatron_patches.check import variants
        from megatron_patches.train.job import build_job

        tell("reading the config and the data")
        job = build_job(config, hardware, lambda line: print(line, file=sys.stderr))
        if job.args.rank == job.args.world_size - 1:
            tell("reading the run's folder")
            _refuse_what_the_folder_would(job)
    except (UserError, OSError) as error:
        return UserError(str(error))
    args = job.args
    has_fast_path = config.kernels != "megatron" and not args.skip_train
    found = Survey(
        run=Path(job.config.run.dir),
        description=f"{hardware.describe(args)}; balancer {config.balancer.name}",
        notes=job.notes,
        gpu=hardware.gpu,
        backend=args.distributed_backend,
        precision=next((name for name in ("fp4", "fp8", "bf16", "fp16") if getattr(args, name)), "fp32"),
        groups=_groups(args),
        remaining=Remaining(**variants.remaining(job)),
        real=None if args.skip_train else variants.real(job),
        shrunk=variants.shrunk(job) if has_fast_path else None,
    )
    return found, versions.installed(config, hardware)


def in_scratch(config: Config, flags: dict[str, Any], folder: Path) -> Config:
    """`config` with other flags, as a run that writes only into `folder` and records every step's loads."""
    moved = {name: str(folder / name) for name in OUTPUT_FLAGS if isinstance(flags.get(name), str)}
    run = replace(config.run, loads_every=1)
    config = replace(config, megatron=flags | moved, run=run, wandb=WandbSettings(), max_epochs=None)
    return config.in_folder(folder)


def _refuse_what_the_folder_would(job: Any) -> None:
    """The refusals of a job that claims its folder and loads its checkpoint. This only reads."""
    from megatron_patches.megatron_args import optimizer_state
    from megatron_patches.plan.preflight import require_writable
    from megatron_patches.runs.folder import refuse_foreign, same_run
    from megatron_patches.train import identity, splits, start

    config, run, found = job.config, Path(job.config.run.dir), identity.identity_of(job)
    start.check_start(config, job.flags, splits.local_prefixes(job.run_config.data.dataset))
    refuse_foreign(run)
    require_writable(run)
    content = identity.content(job, identity.fingerprints(job))
    same_run(run, found.settings, content, config.balancer_defaults(), found)
    if checkpoint := start.continued_checkpoint(config, job.flags):
        start.check_layout_can_load(checkpoint, config, job.flags)
        optimizer_state.check_optimizer_can_load(checkpoint, job.args)


def _groups(args: Any) -> dict[str, links.Groups]:
    """The groups of more than one rank that Megatron will form."""
    from megatron.core.parallel_state import RankGenerator

    from megatron_patches.megatron_args.parallel import parallel_sizes

    (tp, pp, cp, ep, etp), ranks = parallel_sizes(vars(args)), args.world_size
    order = "tp-cp-ep-pp-dp" if args.use_tp_pp_dp_mapping else "tp-cp-ep-dp-pp"
    dense = RankGenerator(tp=tp, ep=1, dp=ranks // (tp * pp * cp), pp=pp, cp=cp, order=order)
    experts = RankGenerator(tp=etp, ep=ep, dp=ranks // (etp * ep * pp), pp=pp, cp=1, order=order)
    groups = {
        links.EXPERT: experts.get_ranks("ep"),
        "tensor-parallel": dense.get_ranks("tp"),
        "context-parallel": dense.get_ranks("cp"),
        "pipeline": dense.get_ranks("pp"),
        "data-parallel": dense.get_ranks("dp-cp"),
        "expert tensor-parallel": experts.get_ranks("tp"),
        "expert data-parallel": experts.get_ranks("dp") if ep > 1 else [[0]],
    }
    return {kind: members for kind, members in groups.items() if len(members[0]) > 1}
