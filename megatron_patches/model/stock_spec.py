"""`architecture: megatron` on the fast path: Megatron's own layers, with our router, experts and loss."""

from dataclasses import replace
from typing import Any

from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training.models.gpt import default_layer_spec, mtp_block_spec
from megatron.training.vocab_utils import calculate_padded_vocab_size

from megatron_patches.model.spec import Specs


class StockSpecs(Specs):
    def vocabulary(self) -> int:
        model, ranks = self.model, self.config.tensor_model_parallel_size
        if not model.should_pad_vocab:
            return model.vocab_size
        return calculate_padded_vocab_size(model.vocab_size, model.make_vocab_size_divisible_by, ranks)

    def stage(self, vp_stage: int | None, pp_rank: int) -> tuple[Any, Any]:
        decoder = default_layer_spec(self.model, vp_stage)
        mtp = mtp_block_spec(self.model, decoder, vp_stage=vp_stage, pp_rank=pp_rank)
        for module in mtp.layer_specs if mtp else ():
            module.submodules.mtp_model_layer = self._layer(module.submodules.mtp_model_layer)
        return replace(decoder, layer_specs=list(map(self._layer, decoder.layer_specs))), mtp

    def _layer(self, layer: ModuleSpec) -> ModuleSpec:
        if getattr(mlp := layer.submodules.mlp, "func", None) is not MoELayer:
            return layer
        return replace(layer, submodules=replace(layer.submodules, mlp=self.with_fast_path(mlp)))
