"""Check all that `attach` was given, on every rank, before anything changes."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import TokenSums
from megatron_patches.config import Config
from megatron_patches.config.schema import config_for_script
from megatron_patches.errors import UserError
from megatron_patches.integrations.forward_passes import DATA_PARALLEL
from megatron_patches.integrations.model_adapter import ModelAdapter
from megatron_patches.integrations.module_hooks import is_a
from megatron_patches.integrations.optimizers import OptimizerAdapter, adapt_optimizer
from megatron_patches.integrations.ranks import Ranks
from megatron_patches.integrations.router_probe import BIAS_NAMES
from megatron_patches.integrations.transformers_model import TransformersModel
from megatron_patches.loggers.script_log import TWO_WANDB_RUNS, open_wandb_run

#: The routers and the optimizers that have a balancer.
ATTACHED: WeakSet[Any] = WeakSet()
#: A class gets a message of its own, from `config_for_script`.
_BALANCERS: Any = str | Mapping | Balancer | type | None


@dataclass(frozen=True)
class Setup:
    config: Config
    model: ModelAdapter
    optimizer: OptimizerAdapter
    ranks: Ranks
    device: torch.device
    experts: int
    topk: int
    #: The rank that writes the run folder: one with an open wandb run, if there is any.
    writer: int
    #: Whether the curves may go to the script's wandb run.
    shares_wandb: bool


def check_setup(
    model: Any,
    optimizer: Any,
    balancer: Any,
    run_dir: str | Path,
    wandb: Any,
    group: Any,
    run: dict[str, Any],
) -> Setup:
    ranks = Ranks(group)
    own: list[Any] = []

    def check() -> tuple[set[tuple[int, int]], bool, Any]:
        config, adapter = attach_config(balancer, run_dir, wandb, run), _adapt_model(model)
        adapter.check_rule(config.balancer)
        own.extend((config, adapter, adapt_optimizer(optimizer, adapter.chunks), _device(adapter, group)))
        if any(each in ATTACHED for each in (*adapter.routers, own[2].optimizer)):
            raise adapter.refusal("it or its optimizer has a balancer already. Call detach() on that first.")
        return adapter.shapes, open_wandb_run() is not None, repr(config.to_tree()["balancer"])

    shapes_by_rank, has_wandb, rules = zip(*ranks.together(check), strict=True)
    config, adapter, optimizer, device = own
    shapes = set().union(*shapes_by_rank)
    if not shapes:
        raise adapter.refusal(f"it has no MoE router with a routing bias ({' or '.join(BIAS_NAMES)}).")
    if len(shapes) > 1:
        kinds = " and ".join(f"top-{topk} of {experts}" for experts, topk in sorted(shapes))
        raise adapter.refusal(f"its routers differ ({kinds}). Attach to a part whose routers are alike.")
    if len({re.sub(r" at 0x\w+", "", rule) for rule in rules}) > 1:
        raise UserError("The ranks were given different balancers, so their biases would drift apart.")
    writer = adapter.logging_rank % ranks.size
    writer = has_wandb.index(True) if any(has_wandb) and not has_wandb[writer] else writer
    experts, topk = shapes.pop()
    return Setup(config, adapter, optimizer, ranks, device, experts, topk, writer, wandb is not False)


def attach_config(balancer: Any, run_dir: str | Path, wandb: Any, run: dict[str, Any]) -> Config:
    """The config for these arguments of `attach`. It refuses the rules that no model could take."""
    if not isinstance(balancer, _BALANCERS):
        raise UserError(f"The balancer is a name, a mapping or a rule, not {type(balancer).__name__}.")
    balancer = dict(balancer) if isinstance(balancer, Mapping) else balancer
    settings = {"project": wandb} if isinstance(wandb, str) else {} if wandb in (None, False) else wandb
    config = config_for_script(balancer, str(run_dir or ""), run, wandb=settings)
    if settings and not config.wandb.project:
        raise UserError("wandb= needs a project, as in wandb={'project': 'moe'}.")
    if settings and open_wandb_run() is not None:
        raise UserError(TWO_WANDB_RUNS)
    rule = config.balancer
    if rule.aux_loss_coefficient:
        raise UserError(
            f"Balancer '{rule.name}' adds to the loss, and attach leaves the loss to your loop. "
            "Use a rule that moves a bias, or your library's own auxiliary loss with balancer none."
        )
    if not isinstance(request := rule.statistics(), TokenSums | None):
        raise UserError(
            f"Balancer '{rule.name}' needs {type(request).__name__}, which attach cannot collect. Use a rule "
            "that needs only counts or TokenSums, or Megatron's pretrain with BalancerCallback."
        )
    return config.in_folder(config.run.dir) if config.run.dir else config


def _adapt_model(model: Any) -> ModelAdapter:
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise UserError(f"attach takes a torch module or a list of them first, not {type(model).__name__}.")
    modules = [module for chunk in chunks for module in chunk.modules()]
    if any(isinstance(module, nn.DataParallel) for module in modules):
        raise UserError(DATA_PARALLEL)
    if "megatron.core" in sys.modules and any(is_a(module, "MegatronModule") for module in modules):
        from megatron_patches.integrations.megatron_model import MegatronModel

        return MegatronModel(chunks)
    return TransformersModel(chunks)


def _device(model: ModelAdapter, group: Any) -> torch.device:
    """Where the biases are, and so the counts and the rule's state."""
    weights = [each for chunk in model.chunks for each in chunk.parameters()]
    devices = {tensor.device for tensor in model.biases() or weights[:1]} or {torch.device("cpu")}
    if len(devices) > 1:
        raise model.refusal("its routers are on several devices. Give each device a process of its own.")
    device = devices.pop()
    needs_gpu = dist.is_initialized() and dist.get_backend(group) == "nccl"
    if device.type == "meta" or (needs_gpu and device.type == "cpu"):
        raise model.refusal(f"it is on the {device.type} device. Attach once it is where it will train.")
    return device
