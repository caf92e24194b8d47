"""The two token mixers: causal attention without Transformer Engine, and Gated DeltaNet."""

from contextlib import nullcontext
from typing import Any

import torch
from megatron.core.jit import jit_fuser
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from megatron_patches.compat.document_bounds import Documents, as_one_row, as_rows
from megatron_patches.kernels import delta_rule
from megatron_patches.kernels.attention import attend, attend_within_documents


class CausalAttention(nn.Module):
    """Causal attention on torch's kernels. Megatron's holds all scores, and has no context parallelism."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, softmax_scale: float | None, **_: Any):
        super().__init__()
        self.dropout = config.attention_dropout
        # As in Megatron: the generator that differs between tensor-parallel ranks, which hold other heads.
        self.forks_rng = bool(self.dropout) and not config.sequence_parallel
        self.scale = softmax_scale
        self.cp_group = pg_collection.cp

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType = AttnMaskType.causal,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """Attend. As in Transformer Engine, the causal mask type stands for `attention_mask`."""
        if attn_mask_type != AttnMaskType.causal or attention_bias is not None:
            raise ValueError("CausalAttention takes no attention_bias, and no attn_mask_type but causal.")
        with get_cuda_rng_tracker().fork() if self.forks_rng else nullcontext():
            return self._attend(query, key, value, packed_seq_params)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, packed: PackedSeqParams | None) -> Tensor:
        options = self.dropout if self.training else 0.0, self.scale
        if packed is None or isinstance(packed, Documents):
            return causal_attention(query, key, value, packed, self.cp_group, *options)
        if packed.qkv_format != "thd" or self.cp_group.size() > 1:
            raise ValueError("CausalAttention takes packed_seq_params as thd, without context parallelism.")
        bounds = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
        lengths = [*bounds.diff().tolist(), len(query) - int(bounds[-1])]
        return attend_within_documents(query, key, value, lengths, [(0, len(query))], *options)


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None,
    cp_group: Any,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """From this rank's [time, batch, heads, dim] to [time, batch, heads * dim]."""
    ranks, rank, spans = cp_group.size(), cp_group.rank(), [(0, len(query))]
    if ranks > 1:
        # Of 2 * ranks chunks of the sequence, this rank holds chunk `rank` and its mirror image.
        chunks = gather_from_sequence_parallel_region(torch.cat((key, value), -1), group=cp_group)
        chunks, size = chunks.chunk(2 * ranks), len(query) // 2
        key, value = torch.cat(chunks[::2] + chunks[::-2]).split((key.shape[-1], value.shape[-1]), dim=-1)
        spans = [(size * chunk, size * (chunk + 1)) for chunk in (rank, 2 * ranks - 1 - rank)]
    if documents is not None:
        length, batch = key.shape[:2]
        spans = [(row * length + start, row * length + end) for row in range(batch) for start, end in spans]
        query, key, value = map(as_one_row, (query, key, value))
        out = attend_within_documents(query, key, value, documents.lengths, spans, dropout, scale)
        return as_rows(out, batch)
    if ranks == 1:
        return attend(query, key, value, dropout, scale)
    halves = zip(query.chunk(2), spans, strict=True)
    return torch.cat([attend(half, key[:end], value[:end], dropout, scale) for half, (_, end) in halves])


class DeltaNet(GatedDeltaNet):
    """Megatron's Gated DeltaNet, whose output gate is SiLU, with a faster torch back end, and `Documents`.

    Megatron hands its operators the boundaries only of THD input. So the rows of a micro-batch with
    `Documents` are joined here, after context parallelism has gathered whole sequences.
    """

    _documents: Documents | None = None
    _rule_normalises = False

    def _setup_variant_attrs(self) -> None:
        super()._setup_variant_attrs()
        if self.gdn_backend == "torch":
            self._rule: Any = delta_rule.gated_delta_rule
        elif self.gdn_backend == "fla":
            self._rule = delta_rule.fla_rule(fastest=self.config.fused_kernels)
        else:
            return
        self.gated_delta_rule: Any = self.rule_within_documents

    def forward_pre_attn_and_core_attn(
        self, *args: Any, packed_seq_params: PackedSeqParams | None = None, **kwargs: Any
    ) -> Tensor:
        """Note the micro-batch's documents. Every pass comes through here, a recomputed one too."""
        self._documents = packed_seq_params if isinstance(packed_seq_params, Documents) else None
        return super().forward_pre_attn_and_core_attn(*args, packed_seq_params=packed_seq_params, **kwargs)

    def pre_gated_delta_rule(
        self, qkvzba: Tensor, batch: int, seq_len: int, cp_size: int, cp_group: Any, cu_seqlens_q: Any = None
    ) -> Any:
        # Megatron reads this weight without calling its module, which is what waits for an overlapped gather.
        ensure_params_ready([self.conv1d.weight])
        if self._documents is not None:
            qkvzba, batch, seq_len = as_one_row(qkvzba)[:, None], 1, batch * seq_len
            cu_seqlens_q = self._documents.cu_seqlens
        return super().pre_gated_delta_rule(qkvzba, batch, seq_len, cp_size, cp_group, cu_seqlens_q)

    def _prepare_input_for_gated_delta_rule(
        self, qkv: Tensor, gate: Tensor, *rest: Any, **options: Any
    ) -> dict[str, Tensor]:
        """On a CPU, leave the copies and the L2 norm to the rule, whose layout makes them cheap."""
        if not (qkv.is_cpu and self.gdn_backend == "torch"):
            return super()._prepare_input_for_gated_delta_rule(qkv, gate, *rest, **options)
        self._rule_normalises = self.use_qk_l2norm
        values = gate.shape[2] * self.value_head_dim
        q, k, v = qkv.split([(qkv.shape[2] - values) // 2] * 2 + [values], dim=2)
        q, k = (x.unflatten(2, (-1, self.key_head_dim)) for x in (q, k))
        g, gates = self._compute_gates(*rest)
        return {"q": q, "k": k, "v": v.view(gate.shape), "g": g, "gate": gate, **gates}

    def rule_within_documents(self, **inputs: Any) -> Any:
        inputs["use_qk_l2norm_in_kernel"] |= self._rule_normalises
        if self._documents is None:
            return self._rule(**inputs)
        inputs["cu_seqlens"] = self._documents.cu_seqlens
        if self.gdn_backend == "torch":  # it steps through a row's chunks in Python, so rows stay apart
            rows = len(self._documents.is_last), -1
            inputs |= {name: inputs[name][0].unflatten(0, rows) for name in ("q", "k", "v", "g", "beta")}
        out, state = self._rule(**inputs)
        return out.flatten(0, 1)[None], state


class SigmoidDeltaNet(DeltaNet):
    """Qwen3.8-Next's variant: the output gate is a sigmoid."""

    @jit_fuser
    def _apply_gated_norm(self, x: Tensor, gate: Tensor) -> Tensor:
        normed = self.out_norm(x.reshape(-1, x.shape[-1])).view(x.shape)
        return (normed * gate.float().sigmoid()).to(x.dtype)
