"""The Qwen-Next model, with the config and builder through which Megatron's `pretrain` makes it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from megatron.core.pipeline_parallel import utils as stages
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlockSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.training.models.gpt import GPTModelBuilder, GPTModelConfig
from torch import Tensor, nn

from megatron_patches.errors import UserError
from megatron_patches.model.gated_residual import STREAMS, StreamReader
from megatron_patches.model.head import FusedLossModel
from megatron_patches.model.spec import LayerSpecs


@dataclass(kw_only=True)
class QwenNextConfig(GPTModelConfig):
    builder: ClassVar[str] = "megatron_patches.model.qwen_next.QwenNextBuilder"

    #: Qwen3.8-Next; otherwise Qwen3-Next.
    gated_residual: bool = True
    #: The parts that stay Megatron's own.
    stock_parts: list[str] = field(default_factory=list)
    #: `kernels: fused`. The builder copies it to the transformer's config, where every module finds it.
    fused_kernels: bool = False


class QwenNextModel(FusedLossModel):
    """Qwen-Next. With the gated residual, decoder and MTP run on STREAMS copies of the embedding."""

    def __init__(self, gated_residual: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gated_residual = gated_residual
        if gated_residual and self.mtp_process and not self.post_process:
            raise UserError("qwen3.8-next needs its MTP module on the last pipeline stage, beside the loss.")
        if gated_residual and self.post_process:
            self.final_read = StreamReader(self.config)
        if self.config.perform_initialization and self.config.tensor_model_parallel_size > 1:
            self._redraw_sliced_weights()

    def _redraw_sliced_weights(self) -> None:
        """Draw anew the weights that Megatron takes from the generator that tensor-parallel ranks share."""
        with get_cuda_rng_tracker().fork():
            for module in self.modules():
                if isinstance(module, nn.Conv1d):
                    module.reset_parameters()
                if isinstance(offset := getattr(module, "softmax_offset", None), nn.Parameter):
                    self.config.init_method(offset)

    def _preprocess(self, *args: Any, **kwargs: Any) -> Any:
        embedded, *rest = super()._preprocess(*args, **kwargs)
        if self.gated_residual and embedded is not None:
            embedded = embedded.repeat(1, 1, STREAMS)
        return (embedded, *rest)

    def _postprocess(self, hidden_states: Tensor, **kwargs: Any) -> Any:
        if self.gated_residual and self.post_process:
            kwargs["extra_block_kwargs"] = {"mhc_multistream": hidden_states}
            hidden_states = self.final_read(hidden_states)
        return super()._postprocess(hidden_states, **kwargs)


class QwenNextBuilder(GPTModelBuilder):
    def build_model(
        self,
        pg_collection: Any,
        pre_process: bool | None = None,
        post_process: bool | None = None,
        vp_stage: int | None = None,
    ) -> QwenNextModel:
        model, config = self._model_config, self._model_config.transformer
        pipeline, chunks = pg_collection.pp, config.virtual_pipeline_model_parallel_size
        if pre_process is None:
            pre_process = stages.is_vp_first_stage(vp_stage, chunks) and stages.is_pp_first_stage(pipeline)
        if post_process is None:
            post_process = stages.is_vp_last_stage(vp_stage, chunks) and stages.is_pp_last_stage(pipeline)

        config.fused_kernels = model.fused_kernels
        specs = LayerSpecs(config, model.gated_residual, model.stock_parts)
        first = get_transformer_layer_offset(config, vp_stage, pipeline.rank())
        layers = specs.backbone()[first : first + get_num_layers_to_build(config, vp_stage, pipeline.rank())]
        modules = [specs.mtp()] * (1 if config.mtp_use_repeated_layer else config.mtp_num_layers or 0)
        passed_on = (
            *("fp16_lm_cross_entropy", "logit_dtype", "share_embeddings_and_output_weights", "vocab_size"),
            *("position_embedding_type", "rotary_percent", "rotary_base", "rope_scaling"),
            *("rope_scaling_factor", "seq_len_interpolation_factor"),
        )
        return QwenNextModel(
            model.gated_residual,
            fused_loss="loss" not in model.stock_parts,
            config=config,
            transformer_layer_spec=TransformerBlockSubmodules(
                layers, None if model.gated_residual else specs.norm
            ),
            mtp_block_spec=MultiTokenPredictionBlockSubmodules(layer_specs=modules) if modules else None,
            max_sequence_length=model.seq_length,
            pre_process=pre_process,
            post_process=post_process,
            pg_collection=pg_collection,
            vp_stage=vp_stage,
            **{name: getattr(model, name) for name in passed_on},
        )
