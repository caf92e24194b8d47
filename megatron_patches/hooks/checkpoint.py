"""Keep the balancer's state in Megatron's checkpoint, and decide what a checkpoint may lack.

The biases are saved by the routers, under Megatron's own keys. The rest of the state goes under
`id_balancing.v1.`, which stock Megatron ignores.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import dict_utils
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase, ShardedTensor
from torch import Tensor

from megatron_patches.errors import UserError

PREFIX = "id_balancing.v1."
# A new bias starts at zero, the quantile bounds follow from the bias, and `_extra_state` is FP8's.
_MAY_BE_ABSENT = re.compile(r"(router\.expert_bias|router\.qb_bin_bounds|\._extra_state)$")


def save_with(model: Any, tensors: Callable[[], dict[str, Tensor]]) -> None:
    """Have each save of this model instance include `tensors()`. One rank calls this."""
    own_entries = model.sharded_state_dict

    def with_state(*args: Any, **kwargs: Any) -> dict[str, Any]:
        state = {PREFIX + k: ShardedTensor.from_rank_offsets(PREFIX + k, v) for k, v in tensors().items()}
        return own_entries(*args, **kwargs) | state

    model.sharded_state_dict = with_state


def saved_entries(directory: Any) -> dict[str, Any]:
    return dict(dcp.FileSystemReader(directory).read_metadata().state_dict_metadata)


def load_state(directory: Any, tensors: dict[str, Tensor]) -> None:
    """Fill those of `tensors` that the checkpoint holds. A stock checkpoint holds none."""
    entries = saved_entries(directory)
    if request := {PREFIX + name: tensor for name, tensor in tensors.items() if PREFIX + name in entries}:
        dcp.load(request, checkpoint_id=directory, no_dist=True)


def review_request(request: dict[str, Any], directory: str, biased: bool) -> None:
    """Before anything is read: let a router start without a saved bias, and refuse any other gap."""
    entries = {key.partition("/")[0]: entry for key, entry in saved_entries(directory).items()}
    if biased and any(key.endswith("router.qb_beta") for key in entries):
        raise UserError(
            f"{directory} was trained with Megatron's micro-batch quantile balancing. Its bias acts on "
            "logits and has no equivalent on scores, so the routing would change."
        )
    problems = []

    def reviewed(item: Any) -> Any:
        if not isinstance(item, ShardedBase):
            return item
        if item.key not in entries and _MAY_BE_ABSENT.search(item.key):
            return LocalNonpersistentObject(item.data)
        saved: torch.Size | None = getattr(entries.get(item.key), "size", None)
        if isinstance(item, ShardedTensor) and not item.key.startswith(("optimizer.", "chained_")):
            if saved is None:
                problems.append(f"it has no {item.key}")
            elif tuple(saved) != item.global_shape and not item.allow_shape_mismatch:
                problems.append(f"{item.key} is {list(saved)} there and {list(item.global_shape)} here")
        return item

    dict_utils.dict_list_map_inplace(reviewed, request)
    if problems:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise UserError(f"The checkpoint {directory} does not fit this model: {problems[0]}{more}.")
