"""Count the parameters of the real model, built on torch's meta device."""

import math
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.transformer import TransformerConfig
from torch import nn

from megatron_patches.config import Config
from megatron_patches.config.families import family_of
from megatron_patches.hardware import TE_LAYERS, Hardware
from megatron_patches.megatron_args import table
from megatron_patches.megatron_args.flags import Flags, with_defaults
from megatron_patches.megatron_args.parallel import EP
from megatron_patches.model.fast_path import PARTS, stock_parts
from megatron_patches.train.whole_model import build_model, without_layout

# Megatron's own experts are two modules each, and slow to build, so only a share of them is built.
_MOST_EXPERT_RANKS = 64


@dataclass(frozen=True)
class Count:
    """Parameters, by how a layout divides them."""

    #: Divided by tensor parallelism.
    sliced: int = 0
    #: On every rank of their pipeline stage.
    replicated: int = 0
    #: The routed experts.
    routed: int = 0

    def __add__(self, other: "Count") -> "Count":
        return Count(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.sliced + self.replicated + self.routed


@dataclass(frozen=True)
class Layer:
    count: Count
    linear_attention: bool


@dataclass(frozen=True)
class ParamCount:
    #: The model's sizes. Its parallel sizes mean nothing.
    shape: TransformerConfig
    vocabulary: int
    gated_residual: bool
    tied: bool
    #: Whether `kernels: auto` applies.
    fast_path: bool
    #: Whether `kernels: fused` applies.
    fused: bool
    embedding: Count
    layers: list[Layer]
    #: The final norm or read, and an untied output layer.
    head: Count
    mtp: Count
    #: The model itself, on the meta device.
    model: Any = field(compare=False, repr=False)

    @property
    def backbone(self) -> Count:
        return sum((layer.count for layer in self.layers), self.embedding + self.head)

    def stock_parts(self, flags: Flags) -> Collection[str]:
        """The parts that stay Megatron's under these flags."""
        return stock_parts(vars(with_defaults(flags))) if self.fast_path else PARTS

    def active(self, count: Count) -> int:
        """The parameters that one token uses, counting all of the embedding, as the paper does."""
        unused = self.shape.num_moe_experts - self.shape.moe_router_topk
        return count.total - count.routed * unused // self.shape.num_moe_experts


def count_parameters(config: Config, vocabulary: int) -> ParamCount:
    """Count a config's parameters by building it. Needs `adapt_megatron(Hardware(), "meta")`."""
    whole = without_layout(config, vocabulary, ("model", "mtp"))
    flags = {name: value for name, value in whole.megatron.items() if not table.entry(name).is_unchecked}
    ranks = math.gcd(whole.megatron["num_experts"], _MOST_EXPERT_RANKS)
    layers = TE_LAYERS if config.architecture == "megatron" else Hardware()  # ours are the same with TE
    model = build_model(replace(whole, megatron=flags | {EP: ranks}), layers, ranks)

    def count(parameters: Iterable[tuple[str, Any]]) -> Count:
        total = Count()
        for name, parameter in parameters:
            if ".experts." in f".{name}":
                total += Count(routed=parameter.numel() * ranks)
            elif getattr(parameter, "tensor_model_parallel", False):
                total += Count(sliced=parameter.numel())
            else:
                total += Count(replicated=parameter.numel())
        return total

    def layer(module: nn.Module) -> Layer:
        return Layer(count(module.named_parameters()), isinstance(module.self_attention, GatedDeltaNet))

    named = list(model.named_parameters())
    return ParamCount(
        shape=model.config,
        vocabulary=vocabulary,
        gated_residual=family_of(config.architecture).streams > 1,
        fast_path=config.kernels != "megatron",
        fused=config.kernels == "fused",
        tied=model.share_embeddings_and_output_weights,
        embedding=count(model.embedding.named_parameters()),
        layers=[layer(module) for module in model.decoder.layers],
        head=count(
            item for item in named if not item[0].startswith(("embedding.", "decoder.layers.", "mtp."))
        ),
        mtp=count(item for item in named if item[0].startswith("mtp.")),
        model=model,
    )
