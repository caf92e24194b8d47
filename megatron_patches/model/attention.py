"""The two token mixers: causal attention without Transformer Engine, and Gated DeltaNet."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.jit import jit_fuser
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from megatron_patches.kernels import delta_rule


class CausalAttention(nn.Module):
    """Megatron's own fallback materialises the scores and refuses context parallelism."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, softmax_scale: float | None, **_: Any):
        super().__init__()
        self.dropout = config.attention_dropout
        self.scale = softmax_scale
        self.cp_group = pg_collection.cp

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **_: Any) -> Tensor:
        """From [time, batch, heads, dim] to [time, batch, heads * dim]."""
        ranks, rank = self.cp_group.size(), self.cp_group.rank()
        if ranks == 1:
            return self._attend(query, key, value)
        # Of 2 * ranks chunks of the sequence, this rank holds chunk `rank` and its mirror image.
        chunks = gather_from_sequence_parallel_region(torch.cat((key, value), -1), group=self.cp_group)
        chunks = chunks.chunk(2 * ranks)
        key, value = torch.cat(chunks[::2] + chunks[::-2]).chunk(2, dim=-1)
        ends = (len(query) // 2 * (chunk + 1) for chunk in (rank, 2 * ranks - 1 - rank))
        halves = zip(query.chunk(2), ends, strict=True)
        return torch.cat([self._attend(half, key[:end], value[:end]) for half, end in halves])

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are the last positions of the keys' sequence."""
        square = len(query) == len(key)
        out = F.scaled_dot_product_attention(
            query.permute(1, 2, 0, 3),
            key.permute(1, 2, 0, 3),
            value.permute(1, 2, 0, 3),
            attn_mask=None if square else causal_lower_right(len(query), len(key)),
            is_causal=square,
            dropout_p=self.dropout if self.training else 0.0,
            scale=self.scale,
            enable_gqa=True,
        )
        return out.permute(2, 0, 1, 3).flatten(2).contiguous()


class DeltaNet(GatedDeltaNet):
    """Megatron's Gated DeltaNet, whose output gate is SiLU, with a faster torch back end."""

    def _setup_variant_attrs(self) -> None:
        super()._setup_variant_attrs()
        if self.gdn_backend == "torch":
            self.gated_delta_rule = delta_rule.gated_delta_rule
        elif self.gdn_backend == "fla" and delta_rule.fla_refuses_gated_backward():
            self.gated_delta_rule = delta_rule.gated_delta_rule_by_kda


class SigmoidDeltaNet(DeltaNet):
    """Qwen3.8-Next's variant: the output gate is a sigmoid."""

    @jit_fuser
    def _apply_gated_norm(self, x: Tensor, gate: Tensor) -> Tensor:
        normed = self.out_norm(x.reshape(-1, x.shape[-1])).view(x.shape)
        return (normed * gate.float().sigmoid()).to(x.dtype)
