"""Accumulate weight gradients straight into Megatron's gradient buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def gradient_buffer(weight: Tensor) -> Tensor:
    """Where to add `weight`'s gradient: Megatron's `main_grad`, or fp32 zeros outside Megatron."""
    main_grad = getattr(weight, "main_grad", None)
    return torch.zeros_like(weight, dtype=torch.float32) if main_grad is None else main_grad


def add_rows(buffer: Tensor, index: Tensor, rows: Tensor) -> None:
    """`buffer[index] += rows` in a fixed order: `index_add_` races on a GPU, `index_put_` on a CPU."""
    if buffer.is_cuda:
        buffer.index_put_((index,), rows.to(buffer.dtype), accumulate=True)
    else:
        buffer.index_add_(0, index, rows.to(buffer.dtype))


def add_product(total: Tensor, left: Tensor, right: Tensor, keep: bool = True) -> Tensor:
    """`total += left @ right`, or `=` without `keep`. The product is not rounded to the inputs' type."""
    if left.dtype == total.dtype or left.is_cpu:
        return total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(keep))
    return torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(keep), out=total)


def hand_to_autograd(weight: Tensor, buffer: Tensor) -> Tensor:
    """What `backward` returns for a weight whose gradient was added to `buffer`."""
    if buffer is not getattr(weight, "main_grad", None):
        return buffer.to(weight.dtype)
    # Megatron's overlapped reduction starts from a hook that needs some gradient, and then ignores it.
    weight.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)


def weight_gradient(weight: Tensor, add: Callable[..., Any], *factors: Any) -> Tensor | None:
    """Call `add(buffer, *factors)` unless the weight is frozen, and return what autograd gets."""
    if not weight.requires_grad:
        return None
    buffer = gradient_buffer(weight)
    add(buffer, *factors)
    return hand_to_autograd(weight, buffer)
