"""Honour Megatron's flags for document boundaries and pads, or refuse them by name."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from megatron.training import checkpointing

from megatron_patches.compat import documents as patches
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import table
from megatron_patches.megatron_args.flags import Flags, with_defaults

#: Documents end where the data's index says, or at each end-of-document token.
MASKING = ("dataloader_inter_document_masking", "reset_attention_mask")
RESETTING = ("dataloader_inter_document_masking", "reset_position_ids")


def defaults(user: Flags) -> Flags:
    """Turn off fused RoPE, which takes no positions, and the loader's unused dense mask."""
    flags: Flags = {}
    if any(map(user.get, RESETTING)):
        flags["apply_rope_fusion"] = False
    if any(map(user.get, MASKING)):
        flags["create_attention_mask_in_dataloader"] = False
    return flags


def checked(flags: Flags, architecture: str) -> Flags:
    """Refuse what would leak. It takes flags, because `plan` cannot parse those that need a GPU."""
    args = with_defaults(flags)
    _check_pad_id(args)
    if _is_rotary(args):
        # Latent attention has its own RoPE, which we cannot reset. RoPE is relative, so documents that
        # are kept apart need no reset.
        latent = () if any(_given(args, *MASKING)) else ("multi_latent_attention",)
        for flag in _given(args, *RESETTING):
            _refuse(flag, _given(args, "apply_rope_fusion", *latent))
    elif args.reset_position_ids and not args.dataloader_inter_document_masking:
        _refuse("reset_position_ids", _other_than(args, position_embedding_type="learned_absolute"))
    for flag in _given(args, *MASKING):
        _refuse(flag, _blind_to_documents(args, architecture))
    if args.dataloader_inter_document_masking:
        _refuse(MASKING[0], _given(args, "fim_data"))  # it reports each sample as one document
    return flags


def apply_patches(args: Namespace, causal_attention: Callable[..., Any]) -> None:
    if any(_given(args, *RESETTING)) and _is_rotary(args) and not args.multi_latent_attention:
        patches.rotate_by_position_ids()
    if any(_given(args, *MASKING)):
        patches.keep_documents_apart(causal_attention)


def droppable(saved: Flags, transformer_engine: bool) -> Iterator[str]:
    """The flags that a run of release 0.2.0 may turn off: it ignored them, or they are refused now."""
    if saved.get("position_embedding_type") != "learned_absolute":
        yield "reset_position_ids"
    blind = ("mtp_hsm", "spec", "multi_latent_attention", "experimental_attention_variant")
    if transformer_engine or any(map(saved.get, blind)):
        yield "reset_attention_mask"


def _is_rotary(args: Namespace) -> bool:
    return bool(args.use_rotary_position_embeddings or args.position_embedding_type in ("rope", "yarn"))


def _blind_to_documents(args: Namespace, architecture: str) -> Iterator[str]:
    """The settings under which a layer would mix tokens in a way that the boundaries do not reach."""
    yield from _given(args, "mtp_hsm")
    yield from _other_than(args, attention_cp_layout="zigzag", linear_cp_layout="zigzag")
    if architecture == "megatron":
        yield from _given(args, "spec", "multi_latent_attention", "experimental_attention_variant")
    elif args.experimental_attention_variant:
        yield from _given(args, "deterministic_mode", "gdn_pre_gated_delta_rule_fusion")
        if args.gdn_kernel_backend == "transformer_engine":
            yield "gdn_kernel_backend=transformer_engine"
    stock_attention = table.switched_on(vars(args), stock="attention")
    if args.transformer_impl == "local" and (architecture == "megatron" or stock_attention):
        yield from _given(args, "masked_softmax_fusion")  # its causal kernel reads no mask
    if args.context_parallel_size > 1:  # torch's attention runs then, even with Transformer Engine
        for name in (*stock_attention, *_given(args, "qk_clip", "log_max_attention_logit")):
            yield f"{name} under context parallelism"


def _check_pad_id(args: Namespace) -> None:
    """Refuse a pad id that Megatron would ignore, unless the run has trained with it already."""
    if args.null_tokenizer_pad_id == -1 or checkpointing.checkpoint_exists(args.save):
        return
    if args.tokenizer_type != "NullTokenizer":
        raise UserError(
            f"megatron.null_tokenizer_pad_id does not apply to {args.tokenizer_type}, which has its own."
        )
    end = args.null_tokenizer_eod_id
    end = args.vocab_size and args.vocab_size - 1 if end is None else end
    if args.null_tokenizer_pad_id == end and not args.allow_ambiguous_pad_tokens:
        raise UserError(
            f"megatron.null_tokenizer_pad_id={end} is also the token that ends documents. Choose another, "
            "or add megatron.allow_ambiguous_pad_tokens=true to take every such token for a pad."
        )


def _given(args: Namespace, *names: str) -> Iterator[str]:
    return (name for name in names if getattr(args, name))


def _other_than(args: Namespace, **values: str) -> Iterator[str]:
    return (f"{name}={getattr(args, name)}" for name, value in values.items() if getattr(args, name) != value)


def _refuse(flag: str, settings: Iterator[str]) -> None:
    if setting := next(settings, None):
        raise UserError(f"megatron.{flag} does not work with megatron.{setting}. Leave out one of the two.")
