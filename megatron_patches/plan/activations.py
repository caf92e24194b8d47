"""The bytes that a token leaves on a GPU for the backward pass. Every coefficient of the estimate is here.

They describe the GPU kernels (fla, fused attention). benchmarks/memory.py compares them with a real run,
and tests/plan/test_budget.py with a trace.
"""

from dataclasses import dataclass

from megatron_patches.kernels.loss import chunk_rows
from megatron_patches.megatron_args import table
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.parallel import parallel_sizes
from megatron_patches.megatron_args.param_memory import element_bytes
from megatron_patches.model.fused_attention import FusedAttention
from megatron_patches.model.gated_residual import RANK_DIVISOR, STREAMS
from megatron_patches.plan.param_count import Layer, ParamCount

# Saved tensors, in multiples of a width. An fp32 tensor in a bf16 run counts twice.
#: A gated read, times STREAMS * hidden: the streams, their norm, and the mix before its sigmoid.
GATED_READ = 3
#: Gated DeltaNet, times its query-and-key width: projection, convolution input, l2norm.
DELTA_QK = 3
#: Times its value width: projection with gate, convolution input, value, output, gated output.
DELTA_VALUE = 6
#: Times value heads * key dimension: query and key for each value head, and two fp32 gates. Only fla's
#: KDA kernels, which an H100 needs with Triton 3.6, keep the gates.
DELTA_REPEATED = 6
#: Times value heads: one triangular system for each chunk of 64 tokens.
DELTA_CHUNK = 64
#: Attention, times its query width: projection with gate, QK-norm, RoPE, output, gated output.
ATTENTION_QUERY = 7
#: The same without a gate: projection, QK-norm, RoPE, output.
UNGATED_QUERY = 4
#: Latent attention, times each of its widths: a latent and its norm, query and key, value and output.
LATENT = 2
#: Times its key width: the projections of key and value, QK-norm, RoPE.
ATTENTION_KEY = 4
#: A SwiGLU block, times its width: fc1's output and the activation.
MLP = 3
#: An assignment in Megatron's dispatcher, times hidden: the experts' input.
STOCK_ASSIGNMENT = 1
#: An assignment in ours, with expert parallelism: the rows received.
EXCHANGED = 1
#: Megatron's router, times the number of experts: scores and weights in fp32, and a mask.
STOCK_ROUTER = 5

# The same under `kernels: fused`: what is kept, and what the backward pass recomputes.
#: The streams, and each one's share of the low-rank values.
FUSED_READ = 1 + 1 / RANK_DIVISOR
#: The projection; and the rule's query and key.
FUSED_DELTA_QK = 1, 1
#: Projection with gate, and output; and the rule's value, and the gated output.
FUSED_DELTA_VALUE = 3, 2
#: Projection with gate, and output; and the rotated query, and the gated output.
FUSED_QUERY = 3, 2
#: The projections of key and value; and the rotated key.
FUSED_KEY = 2, 1
#: An expert: fc1's output.
FUSED_EXPERT = 2

#: While a layer runs backward, its gradients and scratch, as a share of what it saved.
BACKWARD_SHARE = 0.7
#: Megatron's loss, in bytes a logit: what each head keeps, and what one head needs for a moment.
STOCK_LOGIT_KEPT, STOCK_LOGIT_SCRATCH = 4, 2


@dataclass
class Activations:
    """Bytes on one GPU for one micro-batch."""

    param_count: ParamCount
    flags: Flags

    def __post_init__(self) -> None:
        flags = self.flags
        self.stock = self.param_count.stock_parts(flags)
        self.parallel = parallel_sizes(flags)
        #: With sequence parallelism, a rank has its share of either the tokens or the widths.
        self.tokens = flags["micro_batch_size"] * flags["seq_length"] / self.parallel.cp / self.parallel.tp
        self.unit = self.tokens * element_bytes(flags)
        selective = flags.get("recompute_granularity") == "selective"
        self.recomputed = set(flags.get("recompute_modules") or ()) if selective else set()

    def residual(self) -> float:
        """What passes between layers; all that full recompute keeps of one."""
        return (
            self.unit
            * self.param_count.shape.hidden_size
            * (STREAMS if self.param_count.gated_residual else 1)
        )

    def layer(self, layer: Layer, recompute: bool = True) -> float:
        """The bytes that a layer keeps; without `recompute`, those during its backward pass."""
        skipped = self.recomputed if recompute else set()
        mixer = (
            self._delta_net(skipped, recompute)
            if layer.linear_attention
            else self._attention(skipped, recompute)
        )
        block = self._moe(skipped) if layer.count.routed else self._dense(skipped)
        return 2 * self.read() + self.unit * (mixer + block)

    def read(self) -> float:
        """What surrounds one sublayer: a gated read and write, or a norm. With the sublayer's input."""
        hidden = self.unit * self.param_count.shape.hidden_size
        if not self.param_count.gated_residual:
            return 2 * hidden
        return (FUSED_READ if self.param_count.fused else GATED_READ) * self.residual() + 2 * hidden

    def mtp_input(self) -> float:
        """The norms and the projection in front of an MTP module's layer."""
        return 4 * self.residual()

    def head(self) -> float:
        """The fused loss keeps no logits, but the gradients of its input and, in fp32, of its weight."""
        if "loss" in self.stock:
            return self.read() + STOCK_LOGIT_KEPT * self.tokens * self.param_count.vocabulary
        # With tensor parallelism, a rank has all the tokens and its slice of the vocabulary.
        hidden, tp = self.param_count.shape.hidden_size, self.parallel.tp
        return self.read() + hidden * (4 * self.param_count.vocabulary / tp + self.unit * (tp - 1))

    def head_scratch(self) -> float:
        if "loss" in self.stock:
            return STOCK_LOGIT_SCRATCH * self.tokens * self.param_count.vocabulary
        tokens = self.tokens * self.parallel.tp
        rows = min(chunk_rows(int(tokens)), tokens)
        return rows * self.param_count.vocabulary / self.parallel.tp * element_bytes(self.flags)

    def _delta_net(self, skipped: set[str], recompute: bool) -> float:
        shape, heads = self.param_count.shape, self.param_count.shape.linear_num_value_heads
        if "gdn" in skipped:
            return 0
        keys = 2 * shape.linear_num_key_heads * shape.linear_key_head_dim
        if self.param_count.fused:
            # Context parallelism sends the gated output on, and that copy is kept.
            value = _fused(FUSED_DELTA_VALUE, recompute) + (recompute and self.parallel.cp > 1)
            return _fused(FUSED_DELTA_QK, recompute) * keys + heads * (
                value * shape.linear_value_head_dim + DELTA_CHUNK
            )
        return (
            DELTA_QK * keys
            + (DELTA_VALUE - ("gdn_norm_out" in skipped)) * heads * shape.linear_value_head_dim
            + heads * (DELTA_REPEATED * shape.linear_key_head_dim + DELTA_CHUNK)
        )

    def _attention(self, skipped: set[str], recompute: bool) -> float:
        shape = self.param_count.shape
        if shape.multi_latent_attention:
            head = LATENT * (shape.qk_head_dim + shape.qk_pos_emb_head_dim + shape.v_head_dim)
            head = shape.v_head_dim if "mla_up_proj" in skipped else head
            return float(
                LATENT * ((shape.q_lora_rank or 0) + shape.kv_lora_rank) + shape.num_attention_heads * head
            )
        query, key = ATTENTION_QUERY if shape.attention_output_gate else UNGATED_QUERY, ATTENTION_KEY
        if (
            self.param_count.fused
            and FusedAttention.fits(shape)
            and shape.num_query_groups >= self.parallel.tp
        ):
            query, key = _fused(FUSED_QUERY, recompute), _fused(FUSED_KEY, recompute)
        heads = query * shape.num_attention_heads + key * shape.num_query_groups
        return float(shape.kv_channels * heads)

    def _dense(self, skipped: set[str]) -> float:
        return 0 if "mlp" in skipped else MLP * self.param_count.shape.ffn_hidden_size

    def _moe(self, skipped: set[str]) -> float:
        shape = self.param_count.shape
        if "moe" in skipped:
            return 0
        stock = "dispatcher" in self.stock
        rows = STOCK_ASSIGNMENT * self.parallel.etp if stock else EXCHANGED * (self.parallel.ep > 1)
        expert = FUSED_EXPERT if self.param_count.fused and not stock else MLP
        routed = shape.moe_router_topk * (expert * shape.moe_ffn_hidden_size + rows * shape.hidden_size)
        width = 0 if "shared_experts" in skipped else shape.moe_shared_expert_intermediate_size or 0
        is_ours = not stock and self.parallel.tp == 1
        shared = expert * width if is_ours else MLP * width + (shape.hidden_size if width else 0)
        return float(
            routed + shared + STOCK_ROUTER * shape.num_moe_experts * (stock or self._router_is_dense())
        )

    def _router_is_dense(self) -> bool:
        """Whether our router leaves the scoring to Megatron's, as it does for a loss or a histogram."""
        kinds = self.flags.get("moe_router_load_balancing_type") or "none"
        return kinds not in ("none", ["none"]) or bool(table.switched_on(self.flags, stock="router"))


def _fused(counts: tuple[int, int], recompute: bool) -> int:
    return counts[0] if recompute else sum(counts)
