"""The shared expert, in steps that can run while tokens travel.

Its gate scales the activation, not the output, so the output need not be saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_patches.kernels import backend, swiglu, swiglu_triton
from megatron_patches.kernels.assignments import indices
from megatron_patches.kernels.gradients import add_product, weight_gradient
from megatron_patches.kernels.routing_triton import float32_product


class SharedExpert(NamedTuple):
    """`sigmoid(gate x) * fc2 swiglu(fc1 x)`, with fc1 [2F, H], fc2 [H, F] and gate [1, H] or none."""

    fc1: Tensor
    fc2: Tensor
    gate: Tensor | None = None

    def activate(self, x_TH: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """The input of fc2, and what `backward` needs."""
        gate_up = x_TH @ self.fc1.T
        if self.gate is None:
            scales_T1 = x_TH.new_ones(len(x_TH), 1, dtype=torch.float32)
        else:
            scales_T1 = float32_product(x_TH, self.gate.T).sigmoid_()
        activation = swiglu.swiglu(gate_up, scales_T1)
        return activation, (x_TH, gate_up, scales_T1, activation if backend.uses_triton(x_TH) else None)

    def backward(self, grad_TH: Tensor, saved: tuple[Any, ...]) -> tuple[Tensor, list[Tensor | None]]:
        """The gradient of the input, and what autograd gets for the three weights."""
        x_TH, gate_up, scales_T1, activation = saved
        inputs = grad_TH @ self.fc2, gate_up, scales_T1
        if backend.uses_triton(x_TH):
            grad_gate_up, grad_scales = swiglu_triton.swiglu_backward(
                *inputs, indices(len(x_TH), x_TH.device)
            )
        else:
            grad_gate_up, grad_scales, activation = swiglu.swiglu_backward(*inputs)
        grads = [
            weight_gradient(self.fc1, add_product, grad_gate_up.T, x_TH),
            weight_gradient(self.fc2, add_product, grad_TH.T, activation),
        ]
        if self.gate is None:
            return grad_gate_up @ self.fc1, [*grads, None]
        grad_logits = torch.ops.aten.sigmoid_backward(grad_scales, scales_T1).to(x_TH.dtype)
        grad_gate = weight_gradient(self.gate, add_product, grad_logits.T, x_TH)
        return (grad_logits * self.gate).addmm_(grad_gate_up, self.fc1), [*grads, grad_gate]
