"""Estimate the peak memory of each pipeline stage, for any layout of a counted model."""

from copy import copy
from dataclasses import dataclass
from typing import Any

from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.layout import micro_batches
from megatron_patches.megatron_args.parallel import parallel_sizes
from megatron_patches.megatron_args.param_memory import element_bytes, memory_bytes
from megatron_patches.plan import muon
from megatron_patches.plan.activations import BACKWARD_SHARE, Activations
from megatron_patches.plan.param_count import Count, Layer, ParamCount


@dataclass(frozen=True)
class Memory:
    """Bytes that torch has allocated on one GPU at the peak of a step."""

    stage: int
    weights: float
    gradients: float
    optimizer: float
    activations: float

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> float:
        return self.state + self.activations


def estimate_memory(param_count: ParamCount, flags: Flags, ranks: int) -> Memory:
    """The stage that needs most."""
    sizes = Activations(param_count, flags)
    stages = (
        _stage(sizes, ranks, stage, chunks) for stage, chunks in enumerate(split_layers(param_count, flags))
    )
    return max(stages, key=lambda memory: memory.total)


def split_layers(param_count: ParamCount, flags: Flags) -> list[list[list[Layer]]]:
    """For each pipeline stage, the layers of each of its chunks, as Megatron deals them out."""
    config, stages = copy(param_count.shape), parallel_sizes(flags).pp
    chunks = flags.get("num_virtual_stages_per_pipeline_rank") or 1
    config.pipeline_model_parallel_size = stages
    config.num_layers_in_first_pipeline_stage = flags.get("decoder_first_pipeline_num_layers")
    config.num_layers_in_last_pipeline_stage = flags.get("decoder_last_pipeline_num_layers")
    ends = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
    for name in ends:
        setattr(config, name, bool(flags.get(name)))
    if size := flags.get("num_layers_per_virtual_pipeline_stage"):
        chunks = (config.num_layers + sum(getattr(config, name) for name in ends)) // (stages * size)
    pattern = flags.get("pipeline_model_parallel_layout")
    custom = pattern and PipelineParallelLayerLayout.from_str(pattern, stages)
    chunks = custom.virtual_pipeline_model_parallel_size if custom else chunks
    config.virtual_pipeline_model_parallel_size = chunks if chunks > 1 else None

    def layers(stage: int, chunk: int | None) -> list[Layer]:
        if custom:
            return [param_count.layers[i] for i in custom.get_layer_id_list(LayerType.decoder, chunk, stage)]
        first = get_transformer_layer_offset(config, chunk, stage)
        return param_count.layers[first : first + get_num_layers_to_build(config, chunk, stage)]

    return [[layers(stage, i if chunks > 1 else None) for i in range(chunks)] for stage in range(stages)]


def _stage(sizes: Activations, ranks: int, stage: int, chunks: list[list[Layer]]) -> Memory:
    param_count, flags = sizes.param_count, sizes.flags
    tp, pp, _, ep, etp = parallel_sizes(flags)
    layers, last = [layer for chunk in chunks for layer in chunk], stage == pp - 1
    count = sum((layer.count for layer in layers), param_count.head + param_count.mtp if last else Count())
    if stage == 0 or (last and (param_count.tied or param_count.mtp.total)):
        count += param_count.embedding
    dense, routed = count.sliced / tp + count.replicated, count.routed / (ep * etp)
    costs = zip(
        memory_bytes(flags, ranks // (tp * pp)), memory_bytes(flags, ranks // (ep * etp * pp)), strict=True
    )
    weights, gradients, optimizer = (dense * a + routed * b for a, b in costs)
    in_step = 0.0
    if flags.get("optimizer") == "muon":
        held = _modules(param_count, chunks, last)
        state, in_step = muon.stage_bytes(param_count, flags, ranks, held, (dense, routed))
        weights, gradients, optimizer = state

    batches = micro_batches(flags, ranks)
    if len(chunks) == 1:
        in_flight = min(pp - stage, batches)
    else:
        group = flags.get("microbatch_group_size_per_vp_stage") or pp
        in_flight = min(2 * (pp - stage - 1) + (len(chunks) - 1) * group + 1, batches * len(chunks))
    kept = in_flight * sum(_kept(sizes, chunk) for chunk in chunks) / len(chunks)

    # The peak comes in the loss, or in a layer's backward pass, when the heads have been freed.
    whole_layer = max((sizes.layer(layer, recompute=False) for layer in layers), default=0)
    rebuilt = whole_layer - min((_kept(sizes, [layer]) for layer in layers), default=0)
    in_backward = BACKWARD_SHARE * whole_layer + (rebuilt if flags.get("recompute_granularity") else 0)
    if stage == 0 or last:
        in_backward += (
            param_count.embedding.total / tp * element_bytes(flags)
        )  # a gradient not yet in its buffer
    in_loss = 0.0
    if last:
        modules = param_count.shape.mtp_num_layers or 0
        kept += modules * _kept_by_mtp(sizes)
        in_loss = (1 + modules) * sizes.head() + sizes.head_scratch()
    return Memory(stage, weights, gradients, optimizer, max(kept + max(in_loss, in_backward), in_step))


def _modules(param_count: ParamCount, chunks: list[list[Layer]], last: bool) -> list[list[Any]]:
    """The built layers of each chunk, with MTP in the model's last."""
    built = dict(zip(map(id, param_count.layers), param_count.model.decoder.layers, strict=True))
    modules = [[built[id(layer)] for layer in chunk] for chunk in chunks]
    modules[-1] += [param_count.model.mtp] if last and param_count.mtp.total else []
    return modules


def _kept(sizes: Activations, layers: list[Layer]) -> float:
    """What one micro-batch leaves in a run of layers until its backward pass."""
    flags = sizes.flags
    if flags.get("recompute_granularity") != "full":
        return sum(map(sizes.layer, layers))
    number = flags.get("recompute_num_layers") or 1
    if flags.get("recompute_method") == "block":
        return len(layers[:number]) * sizes.residual() + sum(map(sizes.layer, layers[number:]))
    return len(layers[::number]) * sizes.residual()


def _kept_by_mtp(sizes: Activations) -> float:
    flags = sizes.flags
    if flags.get("recompute_granularity") == "full" and flags.get("recompute_method") != "block":
        return sizes.residual()
    return sizes.mtp_input() + sizes.layer(Layer(sizes.param_count.mtp, linear_attention=False))
