"""Gated DeltaNet's operators with their backward passes written out, in fp32, for a CPU.

Chunks are [chunks, rows, dim, chunk]. With the tokens last, what scales a token or sums over a narrow head
is vectorised, and few products have a transposed right factor, which takes twice as long.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patches.kernels.delta_decays import chunk_decays
from megatron_patches.kernels.norm_cpu import dots


class CpuConvolution(torch.autograd.Function):
    """`delta_rule.causal_conv1d` within one document, as a sum of shifted copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        taps = weight.T.flip(0).contiguous()  # by how many tokens each looks back
        total = torch.mul(x, taps[0], out=x.new_empty(x.shape))
        for back in range(1, len(taps)):
            total[:, back:].addcmul_(x[:, :-back], taps[back])
        ctx.save_for_backward(x, taps, total if bias is None else total.add_(bias))
        return F.silu(total)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, taps, total = ctx.saved_tensors
        grad = torch.ops.aten.silu_backward(grad.contiguous(), total)
        d_x, d_taps = grad * taps[0], [(grad * x).sum((0, 1))]
        for back in range(1, len(taps)):
            d_x[:, :-back].addcmul_(grad[:, back:], taps[back])
            d_taps.append((grad[:, back:] * x[:, :-back]).sum((0, 1)))
        return d_x, torch.stack(d_taps[::-1], 1), grad.sum((0, 1)) if ctx.needs_input_grad[2] else None


class CpuDeltaRule(torch.autograd.Function):
    """`delta_rule.gated_delta_rule` on chunks. A state is [values, keys], and `u` what the tokens write."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, document: Tensor | None
    ) -> Tensor:
        causal, decay, from_start, to_end = chunk_decays(g.mT, document)
        (chunks, rows, key_dim, chunk), from_start, to_end = k.shape, from_start.mT, to_end.mT
        k_beta = k * beta
        system, scores = (k_beta.mT @ k).mul_(decay), (q.mT @ k).mul_(decay)
        inverse = torch.linalg.solve_triangular(system, torch.eye(chunk), upper=False, unitriangular=True)
        q_start, k_start, k_end = q * from_start, k_beta * from_start, k * to_end
        states, u = k.new_zeros(chunks + 1, rows, v.shape[2], key_dim), torch.empty_like(v)
        for state, following, written, target, erase, solve, key, keep in _by_chunk(
            states[:-1], states[1:], u, v * beta, k_start, inverse.mT, k_end.mT, from_start[..., -1:]
        ):
            torch.bmm(target.baddbmm_(state, erase, alpha=-1), solve, out=written)
            torch.mul(state, keep, out=following).baddbmm_(written, key)
        ctx.save_for_backward(
            *(q, k, v, beta, k_beta, q_start, k_start, k_end),
            *(causal, decay, from_start, to_end, inverse, scores, states, u),
        )
        return _add_product(states[:-1] @ q_start, u, scores.mT).mul_(key_dim**-0.5)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, beta, k_beta, q_start, k_start, k_end, *rest = ctx.saved_tensors
        causal, decay, from_start, to_end, inverse, scores, states, u = rest
        grad = torch.mul(grad, k.shape[2] ** -0.5, out=torch.empty_like(v))
        d_states, d_targets = torch.zeros_like(states), torch.empty_like(v)
        _add_product(d_states[:-1], grad, q_start.mT)
        steps = d_states[:-1], d_states[1:], grad @ scores, d_targets, k_start.mT, inverse, k_end
        for d_state, d_following, d_u, d_target, erase, solve, key, keep in reversed(
            _by_chunk(*steps, from_start[..., -1:])
        ):
            torch.bmm(d_u.baddbmm_(d_following, key), solve, out=d_target)
            d_state.addcmul_(d_following, keep).baddbmm_(d_target, erase, alpha=-1)
        # Of the products before their decay; `d_system` and `d_k_beta` have the opposite sign.
        d_scores, d_system = (grad.mT @ u).mul_(decay), (d_targets.mT @ u).mul_(decay)
        # A token reads its own write without decay. In `d_sums`, its rounding would drown the rest.
        d_own = d_scores.diagonal(dim1=-2, dim2=-1)[:, :, None].clone()
        for d_matrix in (d_scores, d_system):
            d_matrix.diagonal(dim1=-2, dim2=-1).zero_()
        d_q = _add_product((states[:-1].mT @ grad).mul_(from_start), k, d_scores.mT)
        d_k_beta = _add_product((states[:-1].mT @ d_targets).mul_(from_start), k, d_system.mT)
        d_k = _add_product((d_states[1:].mT @ u).mul_(to_end), q, d_scores)
        _add_product(d_k, k_beta, d_system, alpha=-1)
        # A token's summed log decay scales up what the token reads, and scales down what it writes.
        erased = dots(k, d_k_beta, -2)
        d_sums = dots(q, d_q, -2).sub_(dots(k, d_k, -2)).addcmul_(erased, beta, value=-1)
        d_sums[..., -1:] += (d_states[1:] * states[1:]).sum((-2, -1), keepdim=True)
        d_k.addcmul_(d_k_beta, beta, value=-1).addcmul_(q, d_own)
        d_beta = dots(v, d_targets, -2).sub_(erased)
        return d_q.addcmul_(k, d_own), d_k, d_targets.mul_(beta), d_sums @ causal, d_beta, None


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    total.view(-1, *total.shape[2:]).baddbmm_(left.flatten(0, 1), right.flatten(0, 1), alpha=alpha)
    return total


def _by_chunk(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind() for tensor in tensors), strict=True))
