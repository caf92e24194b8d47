"""Check a config for a number of GPUs, and find a layout that works when its own does not."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from megatron.training import global_vars

from megatron_patches.config import Config
from megatron_patches.data.selection import Selection, select_data
from megatron_patches.errors import UserError
from megatron_patches.hardware import TE_LAYERS, Hardware
from megatron_patches.megatron_args import layout, recipe, stages, support, table
from megatron_patches.megatron_args.default_folder import in_its_folder
from megatron_patches.megatron_args.flags import Flags, read_flags, with_defaults
from megatron_patches.megatron_args.parallel import parallel_sizes
from megatron_patches.megatron_args.param_memory import GIB, checkpoint_bytes
from megatron_patches.model import fast_path
from megatron_patches.plan import muon, preflight
from megatron_patches.plan.memory import Memory, estimate_memory
from megatron_patches.plan.param_count import ParamCount, count_parameters
from megatron_patches.train import start
from megatron_patches.train.epochs import MAX_EPOCHS, check_epochs
from megatron_patches.train.job import NO_DATA, Job, build_job, megatron_refusals, start_step

#: The share of a GPU left for CUDA, NCCL, fragmentation, and experts that get more than the mean load.
HEADROOM = 0.1
GPUS_A_NODE = 8
#: What the flags are for: NVIDIA's PyTorch container, with fla.
CLUSTER = Hardware(gpu="GPU", transformer_engine=True, apex=True, fla=True)


@dataclass(frozen=True)
class Plan:
    config: Config
    gpus: int
    gpu_bytes: float
    #: Megatron's flags on the cluster.
    flags: Flags
    param_count: ParamCount
    memory: Memory
    #: How often the job reads each data set.
    epochs: list[str]
    #: What could not be checked here.
    notes: list[str]

    @property
    def checkpoint_bytes(self) -> int:
        if self.flags.get("optimizer") == "muon":
            return muon.checkpoint_size(self.param_count, self.flags)
        return (self.param_count.backbone + self.param_count.mtp).total * checkpoint_bytes(self.flags)


def plan_job(config: Config, gpus: int, gpu_memory: float, ready: bool, image: str | None) -> Plan:
    user = read_flags(config.megatron)
    layout.check_values(user)
    config, has_data = in_its_folder(config), bool(config.data) or any(map(user.get, recipe.DATA_FLAGS))
    notes = preflight.check_packages(config, user, ready, image)
    if precision := preflight.precision_as_trained(config, user):
        notes.append("Planned in fp32, in which the run was trained. On GPUs, add megatron.bf16=false.")
    config = replace(config, megatron=(user := user | precision))
    if ready and not has_data:
        raise UserError(NO_DATA)
    data = select_data(user.get("data_path") or config.data, lambda line: None)
    flags = recipe.assemble(config, user, CLUSTER, data)
    start.check_start(config, flags, data.prefixes)
    param_count, step = count_parameters(config, _vocabulary(flags)), start_step(config, user)
    ahead = replace(config, megatron=layout.from_step(user, step))
    planner = _Planner(ahead, data, param_count, gpu_memory * GIB, start.continued_checkpoint(config, flags))
    if problem := planner.problem({}, gpus):
        raise UserError(f"{problem} {planner.advice(gpus)}".strip())
    job, epochs = _ask_megatron(config, gpus), []
    if has_data:
        preflight.check_tokenizer(job, image)
        preflight.check_folder(job, config)
        epochs = check_epochs(job.args, job.run_config.data.dataset, step, config.max_epochs or MAX_EPOCHS)
    else:
        notes.append("No data is set. To train, add data=FOLDER.")
    preflight.check_checkpoints(job, config, flags, param_count.model)
    planner.check_it_loads({})
    if ready:
        preflight.require_writable(Path(config.run.dir))
    if unchecked := [name for name, value in user.items() if value and table.entry(name).is_unchecked]:
        notes.append(f"Not checked, as only a GPU machine can: {', '.join(unchecked)}.")
    notes += [*support.notes(config, user, flags), *stages.notes(user, flags)]
    notes += fast_path.notes(config, vars(with_defaults(flags)), planner.continued)
    return Plan(config, gpus, planner.gpu_bytes, flags, param_count, planner.memory({}, gpus), epochs, notes)


def _vocabulary(flags: Flags) -> int:
    if rows := flags.get("padded_vocab_size"):
        return int(rows)
    if not (size := flags.get("vocab_size")):
        raise UserError("The vocabulary's size is unknown. Set data or megatron.padded_vocab_size.")
    multiple = (flags.get("make_vocab_size_divisible_by") or 128) * parallel_sizes(flags).tp
    return int(size + -size % multiple)


@dataclass
class _Planner:
    """Each method takes a change to the user's flags."""

    config: Config
    data: Selection
    param_count: ParamCount
    gpu_bytes: float
    #: The checkpoint whose optimizer state the job loads.
    continued: Path | None

    def flags(self, change: Flags) -> Flags:
        return recipe.assemble(self.config, self.config.megatron | change, CLUSTER, self.data)

    def check_it_loads(self, change: Flags) -> None:
        if self.continued:
            start.check_layout_can_load(self.continued, self.config, self.flags(change))

    def memory(self, change: Flags, gpus: int) -> Memory:
        with megatron_refusals():
            return estimate_memory(self.param_count, self.flags(change), gpus)

    def fits(self, change: Flags, gpus: int) -> bool:
        return self.memory(change, gpus).total <= (1 - HEADROOM) * self.gpu_bytes

    def problem(self, change: Flags, gpus: int) -> str | None:
        user = self.config.megatron | change
        if problem := layout.layout_problem(user, gpus):
            return problem
        _ask_megatron(replace(self.config, megatron=user), gpus)
        if self.fits(change, gpus):
            return None
        memory = self.memory(change, gpus)
        return (
            f"The layout will not fit: a GPU needs about {memory.total / GIB:,.0f} GiB "
            f"({memory.state / GIB:,.0f} for weights, gradients and optimizer state, "
            f"{memory.activations / GIB:,.0f} for activations), and has {self.gpu_bytes / GIB:,.0f} GiB, "
            f"of which {HEADROOM:.0%} must stay free."
        )

    def advice(self, gpus: int) -> str:
        """A layout for these GPUs; or else for fewer of them; or else for more."""
        fewer = layout.most_usable_ranks(self.config.megatron, gpus)
        doublings = (1 << power for power in range(gpus.bit_length(), 13))
        # Fewer GPUs need no less memory, but may be all that can load the checkpoint.
        halvings = [1 << power for power in reversed(range(gpus.bit_length()))] if self.continued else []
        for count in dict.fromkeys((gpus, fewer or gpus, *halvings, *doublings)):
            for change in self._changes(count):
                try:
                    self.check_it_loads(change)
                    if self.fits(change, count) and not self.problem(change, count):
                        return f"This can work on {count} GPUs: {layout.as_overrides(change)}"
                except UserError:
                    continue
        return "No other layout was found."

    def _changes(self, gpus: int) -> Iterator[Flags]:
        """Valid layouts, those likely to be fastest first."""
        user = self.config.megatron
        sharded = {} if user.get("use_distributed_optimizer") else {"use_distributed_optimizer": True}
        full = {"recompute_granularity": "full"} | dict.fromkeys(user.keys() & {"recompute_modules"})
        # With many replicas, padding each to Muon's largest weight can cost more than the weights.
        compact = [sharded | {"layer_wise_param_layout": "compact"}] * (user.get("optimizer") == "muon")
        options = product(layout.nearby_layouts(user, gpus), ({}, sharded, *compact), ({}, full))
        changes = (sizes | optimizer | recompute for sizes, optimizer, recompute in options)
        yield from sorted(changes, key=lambda change: _slowdown(user | change) + 0.01 * len(change))


def _ask_megatron(config: Config, gpus: int) -> Job:
    """The job without the flags that only a GPU machine can check. Raises what `idbal train` would."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # CUDA's own setting, which Megatron checks
    global_vars.destroy_global_vars()
    checked = {name: value for name, value in config.megatron.items() if not table.entry(name).is_unchecked}
    config = replace(config, megatron=checked)
    return build_job(config, replace(TE_LAYERS, gpu="GPU"), lambda line: None, pretended_ranks=gpus)


def _slowdown(flags: Flags) -> float:
    """A rule of thumb that only orders suggestions: the share of time that each choice adds."""
    tp, pp, cp, ep, _ = parallel_sizes(flags)
    return float(
        0.1 / flags["micro_batch_size"]
        + 0.05 * (pp - 1)
        + 0.25 * (tp - 1 + cp - 1)
        + (0.4 + ep / 1000 if ep > GPUS_A_NODE else 0.02 / ep)
        + 0.3 * (flags.get("recompute_granularity") == "full")
    )
