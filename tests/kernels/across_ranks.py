"""Checks of the kernels that span ranks, against float64 autograd on the whole tensors.

Every rank draws everything from one seed, and takes its own part. `python -m` runs them on three ranks, for
Triton's interpreter, which only a new process can have.
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_patches.compat import no_gpu
from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.exchange import Exchange
from megatron_patches.kernels.experts import routed_experts
from megatron_patches.kernels.experts_fused import fused_experts
from megatron_patches.kernels.loss import linear_cross_entropy
from megatron_patches.kernels.routing import route
from megatron_patches.kernels.shared_expert import SharedExpert
from tests.kernels.cases import close, expert_inputs, leaf, plain_experts
from tests.kernels.fused_moe_cases import plain_layer

RANKS = 3


def own(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


def summed(tensor):
    dist.all_reduce(tensor := tensor.float().clone())
    return tensor


def check_exchange(tokens, local, topk, shared, used_ranks, fused, dtype):
    """Only the experts of the first `used_ranks` are chosen."""
    torch.manual_seed(0)
    tokens, experts = tokens * RANKS, local * RANKS
    chosen = torch.rand(tokens, local * used_ranks).topk(topk).indices
    whole = expert_inputs(tokens, experts, topk, 24, 16, shared, device="cpu", dtype=dtype)
    exact, upstream = [t.detach().double().requires_grad_() for t in whole], torch.randn_like(whole[0])
    expected = plain_experts(chosen, *exact)
    expected.backward(upstream.double())

    x, weights, fc1, fc2 = sliced = [own(t.detach()).requires_grad_() for t in whole[:4]]
    chosen = own(chosen)
    exchange = Exchange(sort_assignments(chosen, experts, fused), dist.group.WORLD)
    module = SharedExpert(*whole[4:]) if shared else None
    out = (fused_experts if fused else routed_experts)(x, chosen, weights, fc1, fc2, module, exchange)
    out.backward(own(upstream))
    close(out, own(expected), dtype)
    for ours, theirs in zip(sliced, exact[:4], strict=True):
        close(ours.grad, own(theirs.grad), dtype)
    for ours, theirs in zip(whole[4:], exact[4:], strict=True):
        close(summed(ours.grad), theirs.grad, dtype)


def check_fused_layer_with_its_router(tokens, local, topk, dtype):
    torch.manual_seed(0)
    kind, experts = {"device": "cpu", "dtype": dtype}, local * RANKS
    x, _, *weights = expert_inputs(tokens * RANKS, experts, topk, 24, 136, 8, **kind)
    whole = [x, *weights, leaf(experts, 24, scale=0.2, **kind)]
    exact, upstream = [t.detach().double().requires_grad_() for t in whole], torch.randn_like(x)
    expected = plain_layer((exact[0] @ exact[-1].T).topk(topk).indices, False, *exact)
    expected.backward(upstream.double())

    x, fc1, fc2 = sliced = [own(t.detach()).requires_grad_() for t in whole[:3]]
    weights, chosen = route(x, whole[-1], None, topk)
    exchange = Exchange(sort_assignments(chosen, experts, fused=True), dist.group.WORLD)
    out = fused_experts(x, chosen, weights, fc1, fc2, SharedExpert(*whole[3:-1]), exchange)
    out.backward(own(upstream))
    close(out, own(expected), dtype)
    for ours, theirs in zip(sliced, exact[:3], strict=True):
        close(ours.grad, own(theirs.grad), dtype)
    for ours, theirs in zip(whole[3:], exact[3:], strict=True):
        close(summed(ours.grad), theirs.grad, dtype)


def check_sliced_loss(tokens, words, gap, dtype):
    """The first slice's logits are `gap` above the others', so its share of the softmax may be all."""
    torch.manual_seed(0)
    kind, words = {"device": "cpu", "dtype": dtype}, words * RANKS
    x, weight = leaf(tokens, 16, **kind).detach(), leaf(words, 16, scale=0.25, **kind).detach()
    x[:, 0], weight[:, 0] = 1, gap * (torch.arange(words) < words // RANKS)
    targets = torch.randint(words, (tokens,))
    targets[:5] = torch.tensor([-1, 0, words // RANKS - 1, words // RANKS, words - 1])
    exact = [tensor.double().requires_grad_() for tensor in (x, weight)]
    logits = exact[0] @ exact[1].T
    expected = F.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    (0.37 * expected.sum()).backward()

    x, weight = x.requires_grad_(), own(weight).requires_grad_()
    losses, predictions = linear_cross_entropy(x, weight, targets, group=dist.group.WORLD)
    losses.backward(torch.where(targets >= 0, 0.37, 5.0))
    close(losses, expected, dtype)
    close(logits.gather(1, predictions[:, None])[:, 0], logits.amax(1), dtype)
    close(summed(x.grad), exact[0].grad, dtype)
    close(weight.grad, own(exact[1].grad), dtype)


def check_all(interpreted=False, **init):
    no_gpu.fake_cuda_runtime()
    dist.init_process_group("gloo", **init)
    for dtype in (torch.float32,) if interpreted else (torch.float32, torch.bfloat16):
        for fused in (False, True) if interpreted else (False,):
            check_exchange(11, 3, 3, 8, RANKS, fused, dtype)
            check_exchange(5, 2, 2, 0, 1, fused, dtype)
        check_sliced_loss(9, 35, 0, dtype)
    check_sliced_loss(9, 35, 200, torch.float32)
    if interpreted:
        check_fused_layer_with_its_router(6, 2, 3, torch.float32)
        check_exchange(4, 1, 2, 8, RANKS, True, torch.float16)  # a weight takes two of a row's elements
    else:
        check_sliced_loss(1100, 20, 0, torch.float32)  # two chunks


def _interpreted_rank(rank, folder):
    check_all(True, init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    from tests.kernels.interpreted import interpret

    interpret()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(_interpreted_rank, (scratch,), RANKS, start_method="fork")
