"""Bring a padding mask to the routers of every pipeline stage."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_patches.compat.patch import around

#: The places of the embedding and the padding mask in what `GPTModel._preprocess` returns.
_EMBEDDED, _MASK = 0, 5


@functools.cache
def scatter_padding_mask_on_every_stage() -> None:
    """Cut the padding mask to this rank's tokens on every pipeline stage.

    Under sequence parallelism Megatron cuts the mask to a rank's tokens only where it embeds them.

    A later stage fails on the whole mask. One that a script has cut already stays as it is.
    """
    from megatron.core.models.gpt import GPTModel

    @around(
        GPTModel,
        "_preprocess",
        *("self", "input_ids", "position_ids", "decoder_input", "inference_context", "packed_seq_params"),
        "padding_mask",
    )
    def scattered(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = list(original(model, *args, **kwargs))
        mask, group = outputs[_MASK], model.pg_collection.tp
        if mask is not None and model.config.sequence_parallel:
            hidden = outputs[_EMBEDDED] if model.pre_process else model.decoder.input_tensor
            if mask.numel() == hidden.shape[:2].numel() * group.size():
                outputs[_MASK] = mask.chunk(group.size(), dim=1)[group.rank()].contiguous()
        return tuple(outputs)
