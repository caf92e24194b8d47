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
    """`sigmoid(gate x) * fc2 swiglu(fc1 x)`, with fc1 [2F, H], fc2 [H, F] and gate [1, H]."""

    fc1: Tensor
    fc2: Tensor
    gate: Tensor

    def activate(self, x_TH: Tensor, fused: bool) -> tuple[Tensor, tuple[Any, ...]]:
        """The input of fc2, and what `backward` needs."""
        gate_up, triton = x_TH @ self.fc1.T, backend.uses_triton(x_TH)
        if triton and fused:
            activation, scales_T1 = swiglu_triton.gated_swiglu(gate_up, x_TH, self.gate)
        else:
            scales_T1 = float32_product(x_TH, self.gate.T).sigmoid_()
            activation = swiglu.swiglu(gate_up, scales_T1)
        return activation, (x_TH, gate_up, scales_T1, activation if triton and not fused else None)

    def backward(
        self, grad_TH: Tensor, saved: tuple[Any, ...], fused: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The gradient of the input, and what autograd gets for the three weights."""
        x_TH, gate_up, scales_T1, activation = saved
        inputs = grad_TH @ self.fc2, gate_up, scales_T1
        grad_gate_up, grad_scales, activation = (
            swiglu_triton.swiglu_backward(*inputs, indices(len(x_TH), x_TH.device), activation)
            if backend.uses_triton(x_TH)
            else swiglu.swiglu_backward(*inputs)
        )
        if fused and backend.uses_triton(x_TH):
            grad_logits, grad_x = swiglu_triton.gate_backward(grad_scales, scales_T1, self.gate)
        else:
            grad_logits = torch.ops.aten.sigmoid_backward(grad_scales, scales_T1).to(x_TH.dtype)
            grad_x = grad_logits * self.gate
        return grad_x.addmm_(grad_gate_up, self.fc1), [
            weight_gradient(self.fc1, add_product, grad_gate_up.T, x_TH),
            weight_gradient(self.fc2, add_product, grad_TH.T, activation),
            weight_gradient(self.gate, add_product, grad_logits.T, x_TH),
        ]
