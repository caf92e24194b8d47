"""Teach Megatron's own modules the `Documents` that our forward step passes as `packed_seq_params`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_patches.compat.document_bounds import Documents, as_one_row, as_rows
from megatron_patches.compat.patch import around

_ATTENTION = ("self", "query", "key", "value", "attention_mask", "attn_mask_type", "attention_bias")


@functools.cache
def keep_documents_apart(causal_attention: Callable[..., Tensor]) -> None:
    """Apply the four patches below. `causal_attention` serves where Transformer Engine's cannot."""
    shift_mtp_inputs_within_documents()
    keep_mtp_targets_within_documents()
    mask_local_attention()
    pack_te_attention(causal_attention)


def shift_mtp_inputs_within_documents() -> None:
    """Stop MTP's left shift at each boundary. Megatron does that only in THD's layout."""
    from megatron.core.transformer import multi_token_prediction

    @around(
        multi_token_prediction, "roll_tensor", "tensor", "shifts", "dims", "cp_group", "packed_seq_params"
    )
    def roll(original: Callable[..., Any], *args: Any, packed_seq_params: Any = None, **kwargs: Any) -> Any:
        if not isinstance(packed_seq_params, Documents):
            return original(*args, packed_seq_params=packed_seq_params, **kwargs)
        rolled, total = original(*args, **kwargs)
        # Tokens and masks are [batch, time], or two of those stacked; logits are [batch, vocabulary, time].
        is_last = packed_seq_params.is_last.repeat(len(rolled) // len(packed_seq_params.is_last), 1)
        rolled = rolled.masked_fill(is_last if rolled.dim() == 2 else is_last[:, None], 0)
        return rolled, None if total is None else rolled.sum()


def keep_mtp_targets_within_documents() -> None:
    """Mask the MTP targets that lie in the next document.

    The label of a document's last token is the next one's first, and MTP would shift it inward.

    `mtp_input_mask` names the tokens that a target may be reached through. Given to the whole model, it
    fails under sequence parallelism, so only the loss gets it.
    """
    from megatron.core.models.gpt import gpt_model

    @around(gpt_model, "process_mtp_loss", "hidden_states", "labels", "loss_mask")
    def loss(original: Callable[..., Any], **kwargs: Any) -> Any:
        if isinstance(documents := kwargs["packed_seq_params"], Documents):
            kwargs["mtp_input_mask"] = ~documents.is_last
            if kwargs["labels"] is not None:  # the fused loss reads its mask from the labels
                kwargs["labels"] = kwargs["labels"].masked_fill(documents.is_last, 0)
        return original(**kwargs)


def mask_local_attention() -> None:
    """Give Megatron's attention without Transformer Engine a dense mask, the only kind that it takes."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    @around(DotProductAttention, "forward", *_ATTENTION, "packed_seq_params")
    def masked(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not isinstance(documents := kwargs.get("packed_seq_params"), Documents):
            return original(*args, **kwargs)
        document_BS = documents.is_last.cumsum(1) - documents.is_last.long()
        hidden_BSS = ~(document_BS[:, :, None] == document_BS[:, None]).tril()
        return original(*args[:4], hidden_BSS[:, None], **kwargs | {"packed_seq_params": None})


def pack_te_attention(causal_attention: Callable[..., Tensor]) -> None:
    """Pass the documents to Transformer Engine's attention.

    Transformer Engine knows documents only as THD, and splits each one between context-parallel ranks.

    So the rows are joined around its call, and under context parallelism torch's attention runs instead.
    """
    from megatron.core.extensions import transformer_engine
    from megatron.core.packed_seq_params import PackedSeqParams

    if not transformer_engine.HAVE_TE:
        return

    @around(transformer_engine.TEDotProductAttention, "forward", *_ATTENTION, "packed_seq_params")
    def packed(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(documents := kwargs.get("packed_seq_params"), Documents):
            return original(module, *args, **kwargs)
        query, key, value = args[:3]
        if module.config.context_parallel_size > 1:
            from megatron.core.parallel_state import get_context_parallel_group

            scale = module.unfused_attention.softmax_scale  # only its back ends keep it
            options = module.attention_dropout if module.training else 0.0, scale
            return causal_attention(query, key, value, documents, get_context_parallel_group(), *options)
        kwargs["packed_seq_params"] = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=documents.cu_seqlens,
            cu_seqlens_kv=documents.cu_seqlens,
            max_seqlen_q=len(query),
            max_seqlen_kv=len(query),
        )
        joined = (as_one_row(x).contiguous() for x in (query, key, value))
        return as_rows(original(module, *joined, None, **kwargs).flatten(1), query.shape[1])


@functools.cache
def rotate_by_position_ids() -> None:
    """Make RoPE follow `position_ids`. Megatron's counts from the start of the sample."""
    from megatron.core.models.gpt import GPTModel

    @around(GPTModel, "_preprocess", "self", "input_ids", "position_ids")
    def by_position(original: Callable[..., Any], model: Any, **kwargs: Any) -> Any:
        embedded, angles, *rest = original(model, **kwargs)
        packed, positions_BS = kwargs["packed_seq_params"], kwargs["position_ids"]
        if packed is None or packed.qkv_format != "thd":  # in THD, attention restarts them itself
            # As for packed input, the table is not cut to this context-parallel rank's positions.
            table = model.rotary_pos_emb(len(angles) * model.config.context_parallel_size, packed_seq=True)
            angles = (table if isinstance(table, Tensor) else table[0])[positions_BS.T, 0]
        return (embedded, angles, *rest)
