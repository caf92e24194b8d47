"""Refuse impossible values and layouts before anything starts, and name a layout that can work."""

import json
import math
import shlex
from itertools import accumulate, product

from megatron_patches.errors import UserError
from megatron_patches.megatron_args import batches, muon
from megatron_patches.megatron_args.batches import SCHEDULE
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.parallel import CP, EP, ETP, PP, TP, parallel_sizes
from megatron_patches.megatron_args.stages import BY_HAND, LAST_STAGE, is_split, resolve

#: A preset's value for a flag that the user must set.
PLACEHOLDER = "???"
_MOST_STAGES = 16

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
    *(
        "num_layers_per_virtual_pipeline_stage",
        "num_virtual_stages_per_pipeline_rank",
        "recompute_num_layers",
        "make_vocab_size_divisible_by",
    ),
    *("muon_num_ns_steps", "muon_extra_scale_factor"),
)
_NOT_NEGATIVE = (
    *("lr", "min_lr", "weight_decay", "clip_grad", "lr_warmup_iters", "eval_iters", "eval_interval"),
    *("num_workers", "mtp_num_layers", "mtp_loss_scaling_factor", "adam_eps"),
)
_FRACTIONS = ("hidden_dropout", "attention_dropout", "adam_beta1", "adam_beta2", "rotary_percent")
_UNEVEN_STAGES = (*BY_HAND, LAST_STAGE)


def check_values(flags: Flags) -> None:
    given = {name: value for name, value in flags.items() if value is not None}
    for name in (name for name, value in given.items() if value == PLACEHOLDER):
        example = "RUN_FOLDER" if name == "pretrained_checkpoint" else "VALUE"
        raise UserError(f"This config needs megatron.{name}. Add megatron.{name}={example}.")
    for name in (*_REQUIRED, "train_samples" if "train_samples" in given else "train_iters"):
        if name not in given:
            raise UserError(f"megatron.{name} is not set. Set it, or extend a preset such as tiny.")
    rules = (
        (_POSITIVE, lambda value: value > 0, "be positive"),
        (_NOT_NEGATIVE, lambda value: value >= 0, "not be negative"),
        (("muon_momentum",), lambda value: 0 <= value < 1, "be at least 0 and less than 1"),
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
    _check_length(given)
    muon.refuse_unsupported(given)


def _check_length(given: Flags) -> None:
    for name, replaced in (
        (SCHEDULE, ["global_batch_size"]),
        ("train_samples", ["train_iters", "lr_decay_iters", "lr_warmup_iters"]),
    ):
        if name in given and (both := {other: None for other in replaced if given.get(other)}):
            raise UserError(f"megatron.{name} replaces megatron.{next(iter(both))}. Add {as_overrides(both)}")
    if given.get("train_samples", math.inf) < given.get("global_batch_size", 0):
        raise UserError("megatron.train_samples must be at least one megatron.global_batch_size.")
    if "phase_transition_iterations" in given and (SCHEDULE in given or "train_samples" not in given):
        raise UserError(
            "megatron.phase_transition_iterations needs megatron.train_samples and one batch size."
        )


def from_step(flags: Flags, step: int) -> Flags:
    """For checking a layout: the flags with only those batch sizes that come after `step`."""
    if not flags.get(SCHEDULE):
        return flags
    stages = batches.stages(flags)
    ends = accumulate(stage.steps for stage in stages)
    left = [stage.batch_size for stage, end in zip(stages, ends, strict=True) if end > step]
    entries = enumerate(left or [stages[-1].batch_size])
    return flags | {SCHEDULE: " ".join(f"{i * flags['seq_length']}:{size}" for i, size in entries)}


def check_layout(flags: Flags, ranks: int) -> None:
    if (problem := layout_problem(flags, ranks)) is None:
        return
    if (usable := most_usable_ranks(flags, ranks)) is None:
        raise UserError(problem)
    change = as_overrides(nearby_layouts(flags, usable)[0])
    raise UserError(f"{problem} This can work on {usable} rank{'s' * (usable > 1)}: {change}")


def batch_sizes(flags: Flags) -> list[int]:
    """The global batch sizes; none if that is left at one micro-batch for each replica."""
    return [size for _, size in batches.schedule({"global_batch_size": None} | flags) if size]


def micro_batches(flags: Flags, ranks: int) -> int:
    """How many each rank runs in a step of the largest batch size."""
    at_once = flags["micro_batch_size"] * (ranks // parallel_sizes(flags).replica)
    return int(max(batch_sizes(flags), default=at_once) // at_once)


def layout_problem(flags: Flags, ranks: int) -> str | None:
    flags = resolve(flags)
    if not flags.get(SCHEDULE):
        return _problem(flags, ranks, "global_batch_size")
    fixed = (flags | {SCHEDULE: None, "global_batch_size": size} for size in batch_sizes(flags))
    return next(filter(None, (_problem(one, ranks, f"a batch size of {SCHEDULE}") for one in fixed)), None)


def _problem(flags: Flags, ranks: int, batch_name: str) -> str | None:
    (tp, pp, cp, ep, etp), micro = parallel_sizes(flags), flags["micro_batch_size"]
    dp = max(1, ranks // (tp * pp * cp))
    batch = flags.get("global_batch_size") or micro * dp
    chunks = flags.get("num_virtual_stages_per_pipeline_rank") or 1
    layers_a_chunk = flags.get("num_layers_per_virtual_pipeline_stage") or 1
    divisions = [
        ("the number of ranks", ranks, "tensor x pipeline x context parallel size", tp * pp * cp),
        ("the number of ranks", ranks, "expert x expert tensor x pipeline parallel size", ep * etp * pp),
        ("num_experts", flags["num_experts"], EP, ep),
        (batch_name, batch, "micro_batch_size x data-parallel size", micro * dp),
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
    divisions += [(name, flags.get(name) or tp, TP, tp) for name in ("hidden_size", "padded_vocab_size")]
    if groups := flags.get("group_query_attention") and flags.get("num_query_groups"):
        sizes = (("num_query_groups", groups), (TP, tp))
        smaller, larger = sorted(sizes, key=lambda pair: pair[1])
        divisions.append((*larger, *smaller))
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
    ends = [flags.get(f"decoder_{end}_pipeline_num_layers") or 0 for end in ("first", "last")]
    left, other_stages = flags["num_layers"] - sum(ends), pp - sum(map(bool, ends))
    if any(ends) and (left < 0 or other_stages < 0 or (left % other_stages if other_stages else left)):
        return (
            f"The layout cannot work: the first and last stages' own sizes leave {left} layers "
            f"for {other_stages} other stage(s)."
        )
    if tp > 1 and flags.get("sequence_parallel") is False:
        return "The layout cannot work: Megatron's MoE layers need sequence_parallel with tensor parallelism."
    interleaved = chunks > 1 or flags.get("num_layers_per_virtual_pipeline_stage")
    count, group = micro_batches(flags, ranks), flags.get("microbatch_group_size_per_vp_stage") or pp
    if interleaved and (pp == 1 or count < group or 0 < count % group < pp):
        return (
            "The layout cannot work: interleaving needs two or more stages, and micro-batches "
            f"({count} a step) in whole rounds of the stages ({pp})."
        )
    return None


def most_usable_ranks(flags: Flags, ranks: int) -> int | None:
    """The largest number of ranks, up to `ranks`, for which some nearby layout is valid."""
    # Each data-parallel replica needs a sequence, which rules out most counts without a search.
    sizes = parallel_sizes(flags)
    replica = max(2, sizes.tp) * max(_MOST_STAGES, sizes.pp) * sizes.cp
    batch = math.gcd(*batch_sizes(flags))
    counts = range(min(ranks, (batch or ranks) * replica), 0, -1)
    possible = (count for count in counts if count <= replica * math.gcd(count, batch or count))
    return next((count for count in possible if nearby_layouts(flags, count)), None)


def nearby_layouts(flags: Flags, ranks: int) -> list[Flags]:
    """The changes that give a valid layout, smallest first. None of them changes what is trained."""
    tp, pp, cp, ep, etp = parallel_sizes(flags)
    current = {EP: ep, TP: tp, PP: pp, CP: cp, ETP: etp, "micro_batch_size": flags["micro_batch_size"]}
    by_hand = any(flags.get(name) and not is_split(name, flags[name]) for name in _UNEVEN_STAGES)
    options = (
        _divisors(math.gcd(ranks, flags["num_experts"])),
        sorted({tp, 1, 2}),
        sorted({pp, *([] if by_hand else _divisors(ranks, up_to=_MOST_STAGES))}),
        sorted({cp, 1}),
        sorted({etp, 1}),
        _divisors(current["micro_batch_size"]),
    )
    found = []
    for sizes in product(*options):
        change = {name: size for name, size in zip(current, sizes, strict=True) if size != current[name]}
        if layout_problem(flags | change, ranks) is None:
            distance = sum(max(size / current[name], current[name] / size) for name, size in change.items())
            found.append((len(change), distance, change))
    return [change for *_, change in sorted(found, key=lambda entry: entry[:2])]


def _divisors(number: int, up_to: int = 1 << 16) -> list[int]:
    return [size for size in range(1, min(number, up_to) + 1) if number % size == 0]


def as_overrides(change: Flags) -> str:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in change.items()}
    arguments = (f"megatron.{name}={shlex.quote(text)}" for name, text in texts.items())
    return " ".join(arguments) or "the same settings"
