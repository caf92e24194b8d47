"""`architecture: megatron` on the fast path: Megatron's own layers, with our router, experts and loss."""

from dataclasses import replace
from itertools import product
from typing import Any

from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.utils import make_sharded_object_for_checkpoint
from megatron.training.models.gpt import default_layer_spec, mtp_block_spec
from megatron.training.vocab_utils import calculate_padded_vocab_size

from megatron_patches.model.experts import StackedExperts
from megatron_patches.model.spec import Specs


class StockKeyedExperts(StackedExperts):
    """Also saves the empty entry for each expert's layers, without which stock Megatron cannot load it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_load_state_dict_pre_hook(_drop_empty_entries)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        entries, local = super().sharded_state_dict(prefix, sharded_offsets, metadata), len(self.fc1)
        replica = 0, self.tp_group.rank(), self.dp_group.rank()
        for index, layer in product(range(local), ("linear_fc1", "linear_fc2")):
            expert = len(sharded_offsets), self.ep_group.rank() * local + index, self.ep_group.size() * local
            entries[f"{prefix}{index}.{layer}._extra_state"] = make_sharded_object_for_checkpoint(
                None, f"{prefix}experts.{layer}._extra_state", (*sharded_offsets, expert), replica
            )
        return entries


def _drop_empty_entries(experts: StockKeyedExperts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and key.endswith("._extra_state")]:
        del state[key]


class StockSpecs(Specs):
    experts_class = StockKeyedExperts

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
