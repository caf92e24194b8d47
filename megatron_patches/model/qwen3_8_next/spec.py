"""Qwen3.8-Next's layers: those of Qwen3-Next, on the gated residual."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.enums import LayerType
from torch import Tensor

from megatron_patches.compat import upstream
from megatron_patches.errors import UserError
from megatron_patches.model.attention import SigmoidDeltaNet
from megatron_patches.model.fused_attention import FusedSigmoidDeltaNet
from megatron_patches.model.gated_residual import (
    STREAMS,
    GatedResidualLayer,
    GatedResidualMTPLayer,
    StreamReader,
    join_layers,
)
from megatron_patches.model.qwen3_next.spec import Qwen3NextSpecs
from megatron_patches.model.spec import FamilyModel


class GatedResidualModel(FamilyModel):
    """Its decoder and MTP modules run on STREAMS copies of the embedding."""

    def add_modules(self) -> None:
        if self.mtp_process and not self.post_process:
            raise UserError("qwen3.8-next needs its MTP module on the last pipeline stage, beside the loss.")
        join_layers(self.decoder.layers, self.config)
        if self.post_process:
            self.final_read = StreamReader(self.config)

    def _preprocess(self, *args: Any, **kwargs: Any) -> Any:
        embedded, *rest = super()._preprocess(*args, **kwargs)
        return (None if embedded is None else embedded.repeat(1, 1, STREAMS), *rest)

    def _postprocess(self, hidden_states: Tensor, **kwargs: Any) -> Any:
        if self.post_process:
            kwargs["extra_block_kwargs"] = {"mhc_multistream": hidden_states}
            hidden_states = self.final_read(hidden_states)
        return super()._postprocess(hidden_states, **kwargs)


class Qwen38NextSpecs(Qwen3NextSpecs):
    model_class = GatedResidualModel
    delta_net = SigmoidDeltaNet
    fused_delta_net = FusedSigmoidDeltaNet

    @classmethod
    def configure(cls, model: Any, args: Namespace) -> None:
        custom = model.transformer.pipeline_model_parallel_layout
        if custom and args.mtp_num_layers and LayerType.mtp not in custom.layout[-1][-1]:
            raise UserError(
                "megatron.pipeline_model_parallel_layout must end in mL: MTP runs beside the loss."
            )
        upstream.send_all_streams_between_stages(STREAMS)

    def final_norm(self) -> Any:
        return None

    def mtp(self) -> ModuleSpec:
        parts = replace(super().mtp().submodules, layer_norm=StreamReader)
        return ModuleSpec(GatedResidualMTPLayer, submodules=parts)

    def layer(self, index: int | None, is_moe: bool) -> ModuleSpec:
        return ModuleSpec(GatedResidualLayer, submodules=self.sublayers(index, is_moe))


SPECS = Qwen38NextSpecs
