"""What Muon's weights cost in memory and on disk. Its distributed optimizer deals them out whole."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
from torch import nn

from megatron_patches.megatron_args.flags import Flags, with_defaults
from megatron_patches.megatron_args.parallel import parallel_sizes
from megatron_patches.megatron_args.param_memory import ParameterBytes, checkpoint_bytes, memory_bytes
from megatron_patches.optimizer.splits import Heads, muon_weights, splits_of
from megatron_patches.plan.param_count import ParamCount

#: Of the largest weight, in a step: with Nesterov's term, scaled, normalised, and an iteration's results.
_FP32_COPIES = 6
_ADAM_MOMENT_BYTES = 8


class _Weight(NamedTuple):
    """One of Muon's weights, as a rank holds it."""

    shape: tuple[int, ...]
    is_routed: bool
    has_adam_rows: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def stage_bytes(
    param_count: ParamCount, flags: Flags, ranks: int, chunks: list[list[nn.Module]], counts: Sequence[float]
) -> tuple[ParameterBytes, float]:
    """The state on a stage's fullest rank, and what a step needs beside it.

    `chunks` holds the stage's layers, and `counts` all of a rank's parameters: dense, then routed.
    """
    tp, pp, _, ep, etp = parallel_sizes(flags)
    replicas = ranks // (tp * pp), ranks // (ep * etp * pp)
    held = [tuple(_weights(param_count, flags, layers)) for layers in chunks]
    each = memory_bytes(flags, 1)
    total = torch.zeros(3, dtype=torch.float64)
    for is_routed in (False, True):
        left = counts[is_routed] - sum(w.size for chunk in held for w in chunk if w.is_routed == is_routed)
        total += left * torch.tensor(memory_bytes(flags | {"optimizer": "adam"}, replicas[is_routed]))

    # Megatron's bucket size. It cuts only the first stage's first chunk into buckets.
    bucket_size = flags.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * replicas[0])
    is_cut = flags.get("overlap_grad_reduce") and param_count.model.decoder.layers[0] in chunks[0]
    for number, chunk in enumerate(held):
        if ep == 1 and etp == tp:  # experts then share the dense weights' buffer
            buffers = [(chunk, replicas[0])]
        else:
            buffers = [(tuple(w for w in chunk if w.is_routed == x), replicas[x]) for x in (False, True)]
        for weights, sharers in buffers:
            if not flags.get("use_distributed_optimizer"):
                length, shares = sum(weight.size for weight in weights), [list(weights)]
            elif flags.get("layer_wise_param_layout") == "compact":
                length, shares = _compact(weights, sharers)
            else:
                length, shares = _padded(weights, sharers, bucket_size if is_cut and number == 0 else None)
            state = max(_state_bytes(share, each.optimizer) for share in shares)
            total += torch.tensor([length * each.weights, length * each.gradients, state], dtype=total.dtype)
    largest = max((weight.size for chunk in held for weight in chunk), default=0)
    return ParameterBytes(*total.tolist()), 4 * _FP32_COPIES * largest


def checkpoint_size(param_count: ParamCount, flags: Flags) -> int:
    model, adam = param_count.model, checkpoint_bytes(flags | {"optimizer": "adam"})
    total = (param_count.backbone + param_count.mtp).total
    if flags.get("no_save_optim"):
        return total * adam
    whole = {name: value for name, value in flags.items() if not name.endswith("_parallel_size")}
    layers = [*model.decoder.layers, *([model.mtp] if param_count.mtp.total else [])]
    weights = list(_weights(param_count, whole, layers))
    muon = checkpoint_bytes(flags | {"use_distributed_optimizer": False})  # it saves no copy of fp32 weights
    return (total - sum(weight.size for weight in weights)) * adam + int(_state_bytes(weights, muon))


def _state_bytes(weights: Iterable[_Weight], each: float) -> float:
    return sum(weight.size * (each + _ADAM_MOMENT_BYTES * weight.has_adam_rows) for weight in weights)


def _weights(param_count: ParamCount, flags: Flags, layers: Iterable[nn.Module]) -> Iterator[_Weight]:
    """In this layout. The counted model has no tensor parallelism, and some share of the experts."""
    tp, _, _, ep, etp = parallel_sizes(flags)
    experts, options = param_count.shape.num_moe_experts // ep, with_defaults(flags)
    is_stacked = "experts" not in param_count.stock_parts(flags)
    for layer in layers:
        splits, seen = splits_of([layer], options), set()
        names = {weight: name for _, name, weight in muon_weights(layer)}
        for path, weight in layer.named_parameters():  # the order decides what shares a bucket
            if weight not in names or (names[weight] == "router" and options.moe_router_skip_muon):
                continue
            (rows, columns), split = weight.shape[-2:], splits[weight]
            moe_layer, is_routed, _ = path.partition(".experts.")
            if not is_routed:
                rows //= tp if getattr(weight, "tensor_model_parallel", False) else 1
                yield _Weight((rows, columns), False, isinstance(split, Heads) and len(split.adam_rows) > 0)
            elif (moe_layer, names[weight]) not in seen:
                seen.add((moe_layer, names[weight]))
                stack = (experts, rows // etp, columns)
                yield from [_Weight(stack, True)] if is_stacked else [_Weight(stack[1:], True)] * experts


@functools.cache
def _padded(weights: tuple[_Weight, ...], ranks: int, bucket: int | None) -> tuple[int, list[list[_Weight]]]:
    """A buffer's length and each rank's weights, by Megatron's own packing. It pads all to the fullest."""
    parameters: dict[Any, _Weight] = {nn.Parameter(torch.empty(w.shape, device="meta")): w for w in weights}
    for parameter in parameters:
        parameter.is_managed_by_layer_wise_optimizer = True
    config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    full = LayerWiseDistributedOptimizer.compute_full_param_layout(list(parameters), bucket, ranks, config)
    length, shares = 0, [list[_Weight]() for _ in range(ranks)]
    for layout in full.layouts.values():
        length += layout.bucket_indices[-1][1]
        for parameter, (start, _, number) in layout.param_index_map.items():
            first, end = layout.bucket_indices[number]
            shares[(start - first) * ranks // (end - first)].append(parameters[parameter])
    return length, shares


def _compact(weights: tuple[_Weight, ...], ranks: int) -> tuple[int, list[list[_Weight]]]:
    """The same without padding: Megatron deals the weights out by size, to and fro."""
    ordered, turn = sorted(weights, key=lambda weight: weight.size), 2 * ranks
    shares = [ordered[rank::turn] + ordered[turn - 1 - rank :: turn] for rank in range(ranks)]
    return sum(weight.size for weight in weights), shares
