"""Qwen3-Next's layers: Megatron's Gated DeltaNet where `linear_attention_freq` says so."""

from argparse import Namespace
from typing import Any, ClassVar

from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_linear_attention_pattern
from megatron.core.ssm.gated_delta_net import GatedDeltaNetSubmodules
from megatron.core.transformer import ModuleSpec

from megatron_patches.model.attention import DeltaNet
from megatron_patches.model.fused_attention import FusedDeltaNet
from megatron_patches.model.spec import FamilySpecs


class Qwen3NextSpecs(FamilySpecs):
    delta_net: ClassVar[type] = DeltaNet
    fused_delta_net: ClassVar[type] = FusedDeltaNet

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.linear_layers = {i for i, each in enumerate(get_linear_attention_pattern(self.config)) if each}

    @classmethod
    def configure(cls, model: Any, args: Namespace) -> None:
        """Layers that are all alike stay stacked in a checkpoint, as earlier releases saved them."""

    def norm_keys(self, index: int | None) -> dict[str, str]:
        if index not in self.linear_layers:
            return super().norm_keys(index)
        return {"input_layernorm.": "self_attention.in_proj.layer_norm_"}

    def mixer(self, index: int | None) -> ModuleSpec:
        if index not in self.linear_layers:
            return super().mixer(index)
        parts = GatedDeltaNetSubmodules(
            in_proj=self.backend.column_parallel_linear(),
            out_norm=self.norm,
            out_proj=self.backend.row_parallel_linear(),
        )
        is_fused = self.config.fused_kernels and FusedDeltaNet.fits(self.config)
        return ModuleSpec(self.fused_delta_net if is_fused else self.delta_net, submodules=parts)


SPECS = Qwen3NextSpecs
