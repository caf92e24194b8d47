"""`attach`'s adapter for a model of transformers, or any other torch model whose routers are built alike."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from megatron_patches.balancing import Place, RouterCounter
from megatron_patches.integrations.forward_passes import Call, tensors_in
from megatron_patches.integrations.model_adapter import ModelAdapter
from megatron_patches.integrations.module_hooks import is_a
from megatron_patches.integrations.router_probe import BIAS_NAMES, probe
from megatron_patches.integrations.transformers_routers import Site, TransformersRouterCounter

IGNORED_LABEL = -100


class TransformersModel(ModelAdapter):
    def __init__(self, chunks: list[nn.Module]) -> None:
        super().__init__(chunks)
        modules = dict(
            nn.ModuleList(chunks).named_modules() if len(chunks) > 1 else chunks[0].named_modules()
        )
        self.name = _name(list(modules.values()))
        for module in modules.values():
            self._check_module(module)
        self.sites = [
            self._site(modules, path, name)
            for path, module in modules.items()
            for name, _ in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False))
            if name in BIAS_NAMES
        ]
        self.routers = [site.router for site in self.sites]
        self.shapes = {(site.routing.experts, site.routing.topk) for site in self.sites}
        self.score_functions = {site.routing.score_function for site in self.sites}
        self.is_group_limited = any(site.routing.is_group_limited for site in self.sites)

    def biases(self) -> list[Tensor]:
        for site in self.sites:
            if is_a(site.bias, "DTensor"):
                raise self.refusal(
                    f"its bias {site.path}.{site.bias_name} is a parameter that FSDP has sharded, and may "
                    "cast. Pass the biases to fully_shard as ignored_params."
                )
        return [site.bias for site in self.sites]

    def install(self, hooks: ExitStack, calls: Callable[[], list[Call]]) -> Sequence[RouterCounter]:
        torch.compiler.reset()  # code that is compiled already would run without the hooks
        places = [_place(site.path) for site in self.sites]
        if len(set(places)) < len(places):  # several stacks of layers, or several routers a layer
            places = [Place(place.is_mtp, number) for number, place in enumerate(places, 1)]
        pairs = zip(places, self.sites, strict=True)
        return [TransformersRouterCounter(place, site, hooks, calls) for place, site in pairs]

    def note_loss(self, call: Call, output: Any) -> None:
        """A model that is given labels returns their mean loss, or its sum over `num_items_in_batch`."""
        labels = call.argument("labels")
        loss = output.get("loss") if isinstance(output, Mapping) else next(tensors_in(output), None)
        if not (call.staged and call.is_model and isinstance(labels, Tensor) and isinstance(loss, Tensor)):
            return
        if (shifted := call.argument("shift_labels")) is None:
            shifted = labels[:, 1:] if labels.dim() == 2 and not labels.is_floating_point() else labels
        if loss.numel() == 1:
            tokens = (shifted != IGNORED_LABEL).sum().to(loss.device)
            divisor = tokens if (items := call.argument("num_items_in_batch")) is None else items
            total = loss.detach().double() * torch.as_tensor(divisor, device=loss.device)
            call.staged.tally_loss(total.reshape(()), tokens)

    def _check_module(self, module: nn.Module) -> None:
        if is_a(module, "FullyShardedDataParallel"):
            raise self.refusal("FSDP1 flattens the routers and casts their biases. Use FSDP2 (fully_shard).")
        if is_a(module, "DeepSpeedEngine"):
            raise self.refusal("DeepSpeed steps and saves its optimizer itself. Use DDP or FSDP2.")
        if getattr(vars(module).get("config"), "zero_expert_num", 0):
            raise self.refusal(
                "it has zero-computation experts (zero_expert_num), whose share of the tokens sets its cost. "
                "Our rules would give them the same load as the real experts."
            )
        meshes = (getattr(each, "device_mesh", None) for each in module.parameters(recurse=False))
        axes = {name for mesh in meshes if mesh is not None for name in mesh.mesh_dim_names or ()}
        if axes & {"tp", "ep"} or (
            is_a(module, "PreTrainedModel") and (getattr(module, "tp_size", 1) or 1) > 1
        ):
            raise self.refusal(
                "tensor and expert parallelism are supported in Megatron only. Use DDP or FSDP2."
            )

    def _site(self, modules: dict[str, nn.Module], path: str, name: str) -> Site:
        owner = modules[path]
        for candidate in _candidates(modules, path):
            if routing := probe(modules[candidate], getattr(owner, name).numel()):
                if not routing.uses_bias:
                    raise self.refusal(f"the router {candidate} chooses experts without its {name}.")
                layers = (each for each in _outwards(candidate) if _has_experts(modules[each]))
                return Site(path, owner, name, modules[candidate], modules[next(layers, candidate)], routing)
        raise self.refusal(
            f"no module beside {path}.{name} takes hidden states and returns the indices of each token's "
            "experts, so there is nothing to count."
        )


def _candidates(modules: dict[str, nn.Module], path: str) -> Iterator[str]:
    """Where the router of a bias may be: its owner, a module within that, or the one around it."""
    within = [
        name for name, _ in modules[path].named_modules(prefix=path) if "expert" not in name[len(path) :]
    ]
    return (each for each in (*within, path.rpartition(".")[0]) if not _has_experts(modules[each]))


def _has_experts(module: nn.Module) -> bool:
    return any("experts" in name or each.dim() > 2 for name, each in module.named_parameters())


def _outwards(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition(".")[0])


def _place(path: str) -> Place:
    numbers = re.findall(r"\b\d+\b", path)
    return Place("mtp" in path.lower(), int(numbers[-1]) + 1 if numbers else 1)


def _name(modules: list[nn.Module]) -> str:
    """The model's class, whatever has wrapped it."""
    models = [module for module in modules if is_a(module, "PreTrainedModel")] or [
        module for module in modules if not is_a(module, "DistributedDataParallel", "OptimizedModule")
    ]
    return type(models[0]).__name__.removeprefix("FSDP")
