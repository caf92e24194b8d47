"""An MoE layer after its router, as one autograd function: dispatch, experts, shared expert and combine.

As one function it chooses the order of the backward pass too. So what needs no other rank runs while rows
travel, and every rank starts the same collectives in the same order, whatever rows it gets.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from megatron_patches.kernels import backend
from megatron_patches.kernels.assignments import Assignments, sort_assignments
from megatron_patches.kernels.exchange import Exchange
from megatron_patches.kernels.experts_tiled import TiledPlan
from megatron_patches.kernels.experts_triton import TritonPlan
from megatron_patches.kernels.gradients import weight_gradient
from megatron_patches.kernels.shared_expert import SharedExpert


def routed_experts(
    x_TH: Tensor,
    experts_TK: Tensor,
    weights_TK: Tensor,
    fc1: Tensor,
    fc2: Tensor,
    shared: SharedExpert | None = None,
    exchange: Exchange | None = None,
) -> Tensor:
    """[T, H]: each token's weighted sum over its experts. fc1 is [E, 2F, H], gate first; fc2 [E, H, F].

    With `exchange`, fc1 and fc2 are this rank's share of the experts.
    """
    routing = exchange or sort_assignments(experts_TK, len(fc1))
    inputs = x_TH.contiguous(), weights_TK.float().contiguous()
    return _Experts.apply(routing, *inputs, fc1, fc2, *shared or ())


class Plan(Protocol):
    """This rank's experts on one micro-batch's rows, outside autograd."""

    def forward(self, x_TH: Tensor, weights_TK: Tensor, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Any]:
        """The weighted sums, and the tensors that `backward` needs."""

    def backward(self, grad_TH: Tensor, saved: Any, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Tensor, Any]:
        """The gradients of x and the weights, and the factors of fc1's and of fc2's gradient."""

    def add_weight_gradient(self, buffer: Tensor, *factors: Any) -> None: ...


class _NoRows:
    """The plan of a rank whose experts nobody chose."""

    def forward(self, x_TH: Tensor, weights_TK: Tensor, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Any]:
        return torch.empty_like(x_TH), (weights_TK,)

    def backward(self, grad_TH: Tensor, saved: Any, fc1: Tensor, fc2: Tensor) -> tuple[Tensor, Tensor, Any]:
        return torch.empty_like(grad_TH), torch.empty_like(saved[0]), ((), ())

    def add_weight_gradient(self, buffer: Tensor, *factors: Any) -> None:
        pass


def _plan(assignments: Assignments | None, x_TH: Tensor) -> Any:
    if assignments is None or not len(assignments.order):
        return _NoRows()
    return TritonPlan(assignments) if backend.uses_triton(x_TH) else TiledPlan(assignments)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, routing: Exchange | Assignments, x_TH: Tensor, weights_TK: Tensor, *parameters: Tensor
    ) -> Tensor:
        fc1, fc2, *rest = parameters
        shared = SharedExpert(*rest) if rest else None
        activation, shared_saved = shared.activate(x_TH) if shared else (x_TH, ())
        if isinstance(routing, Exchange):
            arriving = routing.dispatch(x_TH, weights_TK)
            plan: Plan = _plan(routing.received_assignments(), x_TH)
            shared_TH = activation @ shared.fc2.T if shared else None
            rows, row_weights = arriving()
            rows, saved = plan.forward(rows, row_weights, fc1, fc2)
            out = routing.combine(rows)(shared_TH)[0]
        else:
            plan = _plan(routing, x_TH)
            out, saved = plan.forward(x_TH, weights_TK, fc1, fc2)
            if shared:
                out.addmm_(activation, shared.fc2.T)
        ctx.save_for_backward(*saved, *shared_saved)
        ctx.routing, ctx.plan, ctx.split = routing, plan, len(saved)
        ctx.stacks, ctx.shared = (fc1, fc2), shared  # the same objects, which have `main_grad`
        return out

    @staticmethod
    def backward(ctx: Any, grad_TH: Tensor) -> Any:
        saved, plan, grad_TH = ctx.saved_tensors, ctx.plan, grad_TH.contiguous()
        exchange = ctx.routing if isinstance(ctx.routing, Exchange) else None
        arriving = exchange.dispatch(grad_TH) if exchange else lambda: (grad_TH,)
        shared_TH, shared_grads = (
            ctx.shared.backward(grad_TH, saved[ctx.split :]) if ctx.shared else (None, ())
        )
        grad_x, grad_weights, factors = plan.backward(*arriving(), saved[: ctx.split], *ctx.stacks)
        returning = exchange.combine(grad_x, grad_weights) if exchange else None
        grads = [
            weight_gradient(stack, plan.add_weight_gradient, *pair)
            for stack, pair in zip(ctx.stacks, factors, strict=True)
        ]
        if returning:
            grad_x, grad_weights = returning(shared_TH)
        elif shared_TH is not None:
            grad_x += shared_TH
        return None, grad_x, grad_weights, *grads, *shared_grads
