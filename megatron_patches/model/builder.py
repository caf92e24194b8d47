"""The config and the builder through which Megatron's `pretrain` makes a model of any architecture."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar

from megatron.core.pipeline_parallel import utils as stages
from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig

from megatron_patches.config.families import STOCK, family_of
from megatron_patches.model.fast_path import PARTS
from megatron_patches.model.spec import Specs
from megatron_patches.model.stock_spec import StockSpecs

_PASSED_ON = (
    *("fp16_lm_cross_entropy", "logit_dtype", "share_embeddings_and_output_weights"),
    *("position_embedding_type", "rotary_percent", "rotary_base", "rope_scaling"),
    *("rope_scaling_factor", "seq_len_interpolation_factor"),
)


@dataclass(kw_only=True)
class FamilyConfig(GPTModelConfig):
    builder: ClassVar[str] = "megatron_patches.model.builder.FamilyBuilder"

    architecture: str = STOCK
    #: The parts that stay Megatron's own.
    stock_parts: list[str] = field(default_factory=list)
    #: `kernels: fused`. The builder copies it to the transformer's config, where every module finds it.
    fused_kernels: bool = False
    #: YaRN's settings, for the export. Megatron keeps them where a checkpoint does not record them.
    yarn: dict[str, Any] = field(default_factory=dict)


def specs_of(architecture: str) -> type[Specs]:
    if architecture == STOCK:
        return StockSpecs
    return import_module(f"{family_of(architecture).package}.spec").SPECS


class FamilyBuilder(GPTModelBuilder):
    def build_model(
        self,
        pg_collection: Any,
        pre_process: bool | None = None,
        post_process: bool | None = None,
        vp_stage: int | None = None,
    ) -> Any:
        model, config = self._model_config, self._model_config.transformer
        if model.architecture == STOCK and set(PARTS) <= set(model.stock_parts):
            return super().build_model(pg_collection, pre_process, post_process, vp_stage)
        pipeline, chunks = pg_collection.pp, config.virtual_pipeline_model_parallel_size
        if pre_process is None:
            pre_process = stages.is_vp_first_stage(vp_stage, chunks) and stages.is_pp_first_stage(pipeline)
        if post_process is None:
            post_process = stages.is_vp_last_stage(vp_stage, chunks) and stages.is_pp_last_stage(pipeline)

        config.fused_kernels = model.fused_kernels
        specs = specs_of(model.architecture)(model)
        decoder, mtp = specs.stage(vp_stage, pipeline.rank())
        return specs.model_class(
            fused_loss="loss" not in model.stock_parts,
            config=config,
            transformer_layer_spec=decoder,
            mtp_block_spec=mtp,
            vocab_size=specs.vocabulary(),
            max_sequence_length=model.seq_length,
            pre_process=pre_process,
            post_process=post_process,
            pg_collection=pg_collection,
            vp_stage=vp_stage,
            **{name: getattr(model, name) for name in _PASSED_ON},
        )
