"""`routed_experts` under `kernels: fused`: the same steps and overlaps in about half the launches.

A row's routing weight, and later that weight's gradient, travel at the end of the row. The activations are
computed again in the backward pass, which can also do the router's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_patches.kernels.assignments import Assignments, sort_assignments
from megatron_patches.kernels.combine_triton import Gate, Router, combine, combine_backward
from megatron_patches.kernels.exchange import Exchange
from megatron_patches.kernels.exchange_triton import Rows, pack, sort_received
from megatron_patches.kernels.experts_backward_triton import FusedPlan, one_expert_plan, parts
from megatron_patches.kernels.gradients import gradient_buffer, hand_to_autograd
from megatron_patches.kernels.shared_expert import SharedExpert


def fused_experts(
    x_TH: Tensor,
    experts_TK: Tensor,
    weights_TK: Tensor,
    fc1: Tensor,
    fc2: Tensor,
    shared: SharedExpert | None = None,
    exchange: Exchange | None = None,
) -> Tensor:
    """`routed_experts`, for at least one token.

    If `weights_TK` is what `TritonRoute` made of `x_TH`, this function also does that one's backward pass.
    """
    assignments = exchange.assignments if exchange else sort_assignments(experts_TK, len(fc1), fused=True)
    router = _router_of(weights_TK, experts_TK, x_TH)
    inputs = x_TH.contiguous(), (weights_TK.detach() if router else weights_TK).float().contiguous()
    weights = router.weight if router else None, fc1, fc2, *(shared or ())
    return _FusedExperts.apply((assignments, exchange, router), *inputs, *weights)


def _router_of(weights_TK: Tensor, experts_TK: Tensor, x_TH: Tensor) -> Router | None:
    node: Any = weights_TK.grad_fn
    if getattr(node, "experts", None) is not experts_TK or node.needs_input_grad[0] != x_TH.requires_grad:
        return None
    routed_TH, scores_TK = node.saved_tensors
    if routed_TH.data_ptr() != x_TH.data_ptr():
        return None
    return Router(None, scores_TK, experts_TK, node.weight, None, not node.is_plain)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        routing: tuple[Assignments, Exchange | None, Router | None],
        x_TH: Tensor,
        weights_TK: Tensor,
        router_weight: Tensor | None,
        fc1: Tensor,
        fc2: Tensor,
        *rest: Tensor,
    ) -> Tensor:
        assignments, exchange, _ = routing
        shared, places_TK = SharedExpert(*rest) if rest else None, assignments.places() if exchange else None
        shared_inputs = (x_TH @ shared.fc1.T, shared.gate) if shared else (None, None)
        rows, shared_activation, scales_T = pack(x_TH, places_TK, weights_TK, *shared_inputs)
        if exchange and rows:
            arriving, count = _send(exchange, rows), sum(exchange.sizes[1])
            plan = FusedPlan(*sort_received(exchange.received_RL, count)) if count else None
        else:
            plan = FusedPlan(assignments)
        shared_TH = shared_activation @ shared.fc2.T if shared and shared_activation is not None else None
        del rows, shared_activation
        if exchange:
            received = arriving()
            inputs, weights_A = received.values, received.numbers[:, 0]
        else:
            inputs, weights_A = x_TH, weights_TK.view(-1)
        results, gate_up = Rows.empty(x_TH, len(weights_A), 0), None
        if plan:
            gate_up, activation = plan.activate(inputs, weights_A, fc1)
            plan.to_places(activation, fc2, results.buffer, forward=True)
        if exchange:
            results = _send(exchange, results, back=True)()
        ctx.save_for_backward(x_TH, inputs, weights_A, gate_up, shared_inputs[0], scales_T)
        ctx.routing, ctx.plan = routing, plan
        ctx.weights, ctx.shared = (router_weight, fc1, fc2, *rest), shared  # the objects with `main_grad`
        return combine(results.buffer, places_TK, assignments.topk, shared_TH)

    @staticmethod
    def backward(ctx: Any, grad_TH: Tensor) -> Any:
        x_TH, inputs, weights_A, gate_up, shared_gate_up, scales_T = ctx.saved_tensors
        (assignments, exchange, router), plan, weights = ctx.routing, ctx.plan, ctx.weights
        fc1, fc2 = weights[1:3]
        buffers = [gradient_buffer(w) if w is not None and w.requires_grad else None for w in weights]
        grad_TH, places_TK = grad_TH.contiguous(), assignments.places() if exchange else None
        rows = pack(grad_TH, places_TK)[0]
        arriving = _send(exchange, rows) if rows else None
        del rows
        shared_TH, gate = None, None
        if ctx.shared:
            shared_TH, gate = _shared_backward(
                ctx.shared, buffers[3:], grad_TH, x_TH, shared_gate_up, scales_T
            )
        grads, count = arriving().buffer if arriving else grad_TH, parts(fc2.shape[2])
        results = Rows.empty(x_TH, len(weights_A), count)
        if plan:
            grad_gate_up, activation = plan.backward_to_gate_up(
                grads, fc2, gate_up, weights_A, results.numbers
            )
            plan.to_places(grad_gate_up, fc1, results.values, forward=False)
        returning = _send(exchange, results, back=True) if exchange else lambda: results
        if plan:
            plan.add_weight_gradients(buffers[1:3], (grad_gate_up, inputs, grads, activation))
        router = router and router._replace(x=x_TH, buffer=buffers[0])
        return (
            None,
            *combine_backward(returning(), count, places_TK, assignments, shared_TH, gate, router),
            *(None if b is None else hand_to_autograd(w, b) for w, b in zip(weights, buffers, strict=True)),
        )


def _send(exchange: Exchange, rows: Rows, back: bool = False) -> Callable[[], Rows]:
    arriving, hidden = exchange.send([rows.buffer], back), rows.hidden
    return lambda: Rows(arriving()[0], hidden)


def _shared_backward(
    shared: SharedExpert,
    buffers: Sequence[Tensor | None],
    grad_TH: Tensor,
    x_TH: Tensor,
    gate_up: Tensor,
    scales_T: Tensor,
) -> tuple[Tensor, Gate | None]:
    """The input's gradient through fc1, and what gives that through the gate."""
    plan = one_expert_plan(len(x_TH), x_TH.device)
    scale_grads_TP = scales_T.new_empty(len(x_TH), parts(shared.fc2.shape[1]))
    grad_gate_up, activation = plan.backward_to_gate_up(
        grad_TH, shared.fc2, gate_up, scales_T, scale_grads_TP
    )
    plan.add_weight_gradients(buffers, (grad_gate_up, x_TH, grad_TH, activation), (scale_grads_TP, scales_T))
    gate = None if shared.gate is None else Gate(scale_grads_TP, scales_T, shared.gate)
    return grad_gate_up @ shared.fc1, gate
