"""Which weights Muon takes, and into which matrices it cuts each.

The module that owns a weight decides, so a new model family needs nothing here.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.qkv_layout import set_mla_qkv_layouts
from torch import Tensor, nn

from megatron_patches.model.experts import StackedExperts


@dataclass(frozen=True)
class Blocks:
    """A weight, or each of a stack of weights, as `count` equally tall matrices."""

    count: int
    #: The dimension, -2 or -1, along which each matrix goes on in the other tensor-parallel ranks.
    sliced_dim: int | None


@dataclass(frozen=True)
class Heads:
    """A fused input projection, as the numbers of each matrix's rows."""

    #: One [matrices, rows] tensor for each height.
    batches: list[Tensor]
    #: This rank's rows that are gates or decays. AdamW takes them.
    adam_rows: Tensor
    sliced_dim: int | None
    #: The ranks' slices cut through heads, so `batches` counts the rows of the whole weight.
    is_gathered: bool = False


Split = Blocks | Heads
#: Consecutive rows of a fused projection: how many, and the rows of one head, or None for AdamW's rows.
_Section = tuple[int, int | None]


def muon_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """The stacked experts and the hidden linear layers' weights, each with its owner and its name there.

    A matrix that a module holds beside its layers, as a gate or the gated residual does, is not among them.
    """
    for owner in model.modules():
        if isinstance(owner, StackedExperts):
            yield from ((owner, f"linear_{name}", getattr(owner, name)) for name in ("fc1", "fc2"))
        for name, layer in owner.named_children():
            if isinstance(layer, nn.Embedding | VocabParallelEmbedding):
                continue
            for key, weight in layer.named_parameters(recurse=False):
                if (
                    re.fullmatch(r"weight\d*", key)  # Transformer Engine numbers its experts' weights
                    and weight.dim() == 2
                    and getattr(weight, "use_muon", True)  # Megatron's mark, as for `moe_router_skip_muon`
                    and not getattr(weight, "is_embedding_or_output_parameter", False)
                ):
                    yield owner, name, weight


def mark_muon_weights(chunks: list[Any]) -> list[Any]:
    """Set `use_muon` on every parameter. It comes before DDP, which gives Muon buffers of its own."""
    for chunk in chunks:
        taken = {weight for _, _, weight in muon_weights(chunk)}
        for parameter in chunk.parameters():
            parameter.use_muon = parameter in taken
    return chunks


def splits_of(chunks: Iterable[nn.Module], options: Any) -> dict[Tensor, Split]:
    """Each of Muon's weights with its split. `options` has the `muon_split_*` flags as attributes."""
    set_mla_qkv_layouts(chunks)
    return {
        weight: _split(owner, name, weight, options)
        for chunk in chunks
        for owner, name, weight in muon_weights(chunk)
    }


def _split(owner: Any, name: str, weight: Any, options: Any) -> Split:
    if name == "linear_qkv" and isinstance(owner, SelfAttention):
        return _attention_heads(owner, weight, options)
    if name == "in_proj" and hasattr(owner, "in_proj_split_sections"):
        sizes = {"query": owner.key_head_dim, "key": owner.key_head_dim, "value": owner.value_head_dim}
        parts = zip(owner.in_proj_split_sections, map(sizes.get, owner.in_proj_split_names), strict=True)
        return _heads(len(weight), list(parts), options)
    if options.muon_split_mla_qkv and (layout := getattr(weight, "qkv_layout", None)) and layout.is_mla:
        return _heads(len(weight), [(size, size) for size in layout.per_head_split_shapes], options)
    has_gate_and_up = name == "linear_fc1" and owner.config.gated_linear_unit
    is_sliced = getattr(weight, "tensor_model_parallel", False)
    return Blocks(2 if has_gate_and_up else 1, weight.partition_dim - weight.dim() if is_sliced else None)


def _attention_heads(attention: Any, weight: Tensor, options: Any) -> Heads:
    """Each query group holds its queries, their output gates, one key and one value."""
    config, ranks = attention.config, attention.pg_collection.tp
    head = config.kv_channels
    queries = config.num_attention_heads // config.num_query_groups * head
    gates: list[_Section] = [(queries, None)] if config.attention_output_gate else []
    sections = [(queries, head), *gates, (head, head), (head, head)]
    if config.num_query_groups >= ranks.size():
        return _heads(len(weight), sections, options)
    whole = _heads(len(weight) * ranks.size(), sections, options)
    own = whole.adam_rows[whole.adam_rows // len(weight) == ranks.rank()] % len(weight)
    return replace(whole, adam_rows=own, sliced_dim=None, is_gathered=True)


def _heads(rows: int, sections: Sequence[_Section], options: Any) -> Heads:
    """Split `rows` rows that repeat the sections: by head, by section, or only Muon's from AdamW's."""
    sizes = [size for size, _ in sections]
    numbers = torch.arange(rows).view(-1, sum(sizes)).split(sizes, dim=1)
    parts = [(part.flatten(), head) for part, (_, head) in zip(numbers, sections, strict=True)]
    adam_rows = torch.cat([torch.arange(0), *(part for part, head in parts if head is None)])
    if not options.muon_split_qkv:
        return Heads([torch.cat([part for part, head in parts if head])[None]], adam_rows, -2)
    by_height = defaultdict(list)
    for part, head in parts:
        if head:
            height = head if options.muon_split_qkv_per_head else len(part)
            by_height[height].append(part.view(-1, height))
    batches = [torch.cat(matrices) for matrices in by_height.values()]
    return Heads(batches, adam_rows, None if options.muon_split_qkv_per_head else -2)
