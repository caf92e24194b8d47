"""Keep the balancer's state in Megatron's checkpoint, and decide what a checkpoint may lack.

The biases are saved by the routers, under Megatron's own keys. The rest of the state goes under
`id_balancing.v1.`, which stock Megatron ignores.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import dict_utils, mapping
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase, ShardedTensor
from torch import Tensor

from megatron_patches.checkpoint import collective, resharding
from megatron_patches.checkpoint.index import read_index
from megatron_patches.errors import UserError

PREFIX = "id_balancing.v1."
# A new bias starts at zero, the quantile bounds follow from the bias, and `_extra_state` is FP8's.
_OPTIONAL = re.compile(r"(router\.expert_bias|router\.qb_bin_bounds|router\.qb_beta|\._extra_state)$")
_OPTIMIZER = ("optimizer.", "chained_")


def save_with(model: Any, tensors: Callable[[], dict[str, Tensor]]) -> None:
    """Have each save of this model instance include `tensors()`. One rank calls this."""
    own_entries = model.sharded_state_dict

    def with_state(*args: Any, **kwargs: Any) -> dict[str, Any]:
        state = {PREFIX + k: ShardedTensor.from_rank_offsets(PREFIX + k, v) for k, v in tensors().items()}
        return own_entries(*args, **kwargs) | state

    model.sharded_state_dict = with_state


def saved_entries(directory: Any) -> dict[str, Any]:
    return dict(read_index(directory).state_dict_metadata)


def load_state(directory: Any, tensors: dict[str, Tensor]) -> None:
    """Fill those of `tensors` that the checkpoint holds. A stock checkpoint holds none.

    The backbone's routers come first, so leaving the MTP module behind drops the last rows.
    """
    entries = saved_entries(directory)
    held = {PREFIX + name: tensor for name, tensor in tensors.items() if PREFIX + name in entries}
    if saved := {key: tensor.new_empty(entries[key].size) for key, tensor in held.items()}:
        dcp.load(saved, checkpoint_id=directory, no_dist=True)
    for key, tensor in held.items():
        tensor.copy_(saved[key][tuple(map(slice, tensor.shape))])


def review_request(
    request: dict[str, Any],
    directory: str,
    biased: bool,
    gather: Callable[[Any], list[Any]] = collective.gather,
) -> None:
    """Before anything is read: let a router start without a saved bias, and refuse any other gap.

    All ranks call this together, unless one holds the whole model and gives its own `gather`.
    """
    entries = {key.partition("/")[0]: entry for key, entry in saved_entries(directory).items()}
    if biased and any(key.endswith("router.qb_beta") for key in entries):
        raise UserError(
            f"{directory} was trained with Megatron's micro-batch quantile balancing. Its bias acts on "
            "logits and has no equivalent on scores, so the routing would change."
        )

    def unless_absent(item: Any) -> Any:
        absent = isinstance(item, ShardedBase) and item.key not in entries and _OPTIONAL.search(item.key)
        return LocalNonpersistentObject(item.data) if absent else item

    dict_utils.dict_list_map_inplace(unless_absent, request)
    wanted = tensors_in(request)
    problems = {tensor.key: problem for tensor in wanted if (problem := _misfit(tensor, entries))}
    # Each rank sees its own pipeline stage only.
    everyone = gather(({t.key for t in wanted if t.key.startswith("decoder.")}, problems))
    used = set().union(*(keys for keys, _ in everyone))
    problems = {key: problem for _, found in everyone for key, problem in found.items()}
    for key, entry in entries.items():
        if (
            key.startswith("decoder.")
            and hasattr(entry, "size")
            and not (key in used or _OPTIONAL.search(key))
        ):
            problems[key] = f"the model has no place for {key}"

    if of_model := [problem for key, problem in problems.items() if not key.startswith(_OPTIMIZER)]:
        more = f" (and {len(of_model) - 1} more)" if len(of_model) > 1 else ""
        raise UserError(f"The checkpoint {directory} does not fit this model: {of_model[0]}{more}.")
    if problems:
        key, problem = next(iter(problems.items()))
        flat = ".bucket_idx_" in key
        reason = "its buckets differ; megatron.ddp_bucket_size and overlap_grad_reduce set them"
        raise resharding.refusal(Path(directory), reason if flat else problem, flat)


def tensors_in(request: dict[str, Any] | list[Any]) -> list[ShardedTensor]:
    found = []
    for item in dict_utils.nested_values(request):
        parts = item.build() if isinstance(item, mapping.ShardedTensorFactory) else item
        found += [part for part in dict_utils.nested_values([parts]) if isinstance(part, ShardedTensor)]
    return found


def _misfit(tensor: ShardedTensor, entries: dict[str, Any]) -> str | None:
    saved = getattr(entries.get(tensor.key), "size", None)
    if saved is None:
        return f"it has no {tensor.key}"
    if tuple(saved) != tuple(tensor.global_shape) and not tensor.allow_shape_mismatch:
        return f"{tensor.key} is {list(saved)} there and {list(tensor.global_shape)} here"
    return None
