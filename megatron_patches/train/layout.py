"""Refuse impossible values and layouts before anything starts, and name a layout that can work."""

from itertools import product

from megatron_patches.errors import UserError
from megatron_patches.train.flags import Flags

TP, PP, CP = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
EP, ETP = "expert_model_parallel_size", "expert_tensor_parallel_size"

_REQUIRED = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "num_experts",
    "seq_length",
    "micro_batch_size",
    "lr",
)
_POSITIVE = (
    *_REQUIRED[:-1],
    *(TP, PP, CP, EP, ETP, "global_batch_size", "train_iters", "train_samples", "moe_router_topk", "seed"),
    *("moe_ffn_hidden_size", "ffn_hidden_size", "kv_channels", "num_query_groups", "save_interval"),
    *("log_interval", "tensorboard_log_interval", "linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "lr_decay_iters", "moe_expert_capacity_factor"),
    *("vocab_size", "padded_vocab_size", "init_method_std", "moe_shared_expert_intermediate_size"),
)
_NOT_NEGATIVE = (
    *("lr", "min_lr", "weight_decay", "clip_grad", "lr_warmup_iters", "eval_iters", "eval_interval"),
    *("num_workers", "mtp_num_layers", "mtp_loss_scaling_factor", "adam_eps"),
)
_FRACTIONS = ("hidden_dropout", "attention_dropout", "adam_beta1", "adam_beta2", "rotary_percent")
_UNEVEN_STAGES = (
    *(
        "pipeline_model_parallel_layout",
        "decoder_first_pipeline_num_layers",
        "decoder_last_pipeline_num_layers",
    ),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)


def check_values(flags: Flags) -> None:
    given = {name: value for name, value in flags.items() if value is not None}
    for name in (*_REQUIRED, "train_samples" if "train_samples" in given else "train_iters"):
        if name not in given:
            raise UserError(f"megatron.{name} is not set. Set it, or extend a preset such as tiny.")
    rules = (
        (_POSITIVE, lambda value: value > 0, "be positive"),
        (_NOT_NEGATIVE, lambda value: value >= 0, "not be negative"),
        (_FRACTIONS, lambda value: 0 <= value <= 1, "be between 0 and 1"),
        (
            ("moe_router_topk",),
            lambda value: value < given["num_experts"],
            "be less than megatron.num_experts",
        ),
        (("min_lr",), lambda value: value <= given["lr"], "not be above megatron.lr"),
        (("hidden_size",), lambda value: value % 8 == 0, "be a multiple of 8"),
        (
            ("lr_warmup_iters",),
            lambda value: value < given.get("lr_decay_iters", given.get("train_iters", value + 1)),
            "be less than megatron.lr_decay_iters (by default, train_iters)",
        ),
    )
    for names, holds, requirement in rules:
        for name in names:
            if name in given and not holds(given[name]):
                raise UserError(f"megatron.{name} must {requirement}, got {given[name]}.")


def check_layout(flags: Flags, ranks: int) -> None:
    if (problem := layout_problem(flags, ranks)) is None:
        return
    working = nearby_layouts(flags, ranks)
    if working:
        raise UserError(f"{problem} This can work on {ranks} ranks: {as_overrides(working[0])}")
    fewer = next((count for count in range(ranks - 1, 0, -1) if nearby_layouts(flags, count)), None)
    if fewer is None:
        raise UserError(problem)
    raise UserError(
        f"{problem} This can work on {fewer} ranks: {as_overrides(nearby_layouts(flags, fewer)[0])}"
    )


def layout_problem(flags: Flags, ranks: int) -> str | None:
    tp, pp, cp, ep = (flags.get(name) or 1 for name in (TP, PP, CP, EP))
    etp, micro = flags.get(ETP) or 1, flags["micro_batch_size"]
    dp = max(1, ranks // (tp * pp * cp))
    batch = flags.get("global_batch_size") or micro * dp
    chunks = flags.get("num_virtual_stages_per_pipeline_rank") or 1
    layers_a_chunk = flags.get("num_layers_per_virtual_pipeline_stage") or 1
    divisions = [
        ("the number of ranks", ranks, "tensor x pipeline x context parallel size", tp * pp * cp),
        ("the number of ranks", ranks, "expert x expert tensor x pipeline parallel size", ep * etp * pp),
        ("num_experts", flags["num_experts"], EP, ep),
        ("global_batch_size", batch, "micro_batch_size x data-parallel size", micro * dp),
        ("num_attention_heads", flags["num_attention_heads"], TP, tp),
        (
            "seq_length",
            flags["seq_length"],
            "what tensor and context parallelism cut it into",
            tp * (2 * cp if cp > 1 else 1),
        ),
        ("moe_ffn_hidden_size", flags.get("moe_ffn_hidden_size") or etp, ETP, etp),
        (
            "moe_shared_expert_intermediate_size",
            flags.get("moe_shared_expert_intermediate_size") or tp,
            TP,
            tp,
        ),
    ]
    if flags.get("linear_attention_freq"):
        heads = flags.get("linear_num_key_heads") or 16
        divisions.append(("linear_num_key_heads", heads, "tensor x context parallel size", tp * cp))
    if not any(flags.get(name) for name in _UNEVEN_STAGES):
        divisions.append(
            ("num_layers", flags["num_layers"], "the pipeline's stages", pp * chunks * layers_a_chunk)
        )
    for name, value, divisor_name, divisor in divisions:
        if value % divisor:
            return (
                f"The layout cannot work: {name} ({value}) is not a multiple of {divisor_name} ({divisor})."
            )
    if tp > 1 and flags.get("sequence_parallel") is False:
        return "The layout cannot work: Megatron's MoE layers need sequence_parallel with tensor parallelism."
    interleaved = chunks > 1 or flags.get("num_layers_per_virtual_pipeline_stage")
    if interleaved and (pp == 1 or batch // (micro * dp) < pp):
        return "The layout cannot work: interleaving needs two or more stages, and a micro-batch for each."
    return None


def nearby_layouts(flags: Flags, ranks: int) -> list[Flags]:
    """The changes that give a valid layout, smallest first."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    current = {name: flags.get(name) or 1 for name in (EP, TP, PP, CP, "micro_batch_size")}
    options = (
        [size for size in divisors if flags["num_experts"] % size == 0],
        {current[TP], 1, 2},
        {current[PP], *(size for size in divisors if size <= 16)},
        {current[CP], 1},
        {current["micro_batch_size"], 1},
    )
    found = []
    for sizes in product(*options):
        change = {name: size for name, size in zip(current, sizes, strict=True) if size != current[name]}
        if layout_problem(flags | change, ranks) is None:
            distance = sum(max(size / current[name], current[name] / size) for name, size in change.items())
            found.append((len(change), distance, change))
    return [change for *_, change in sorted(found, key=lambda entry: entry[:2])]


def as_overrides(change: Flags) -> str:
    return " ".join(f"megatron.{name}={value}" for name, value in change.items()) or "the same settings"
