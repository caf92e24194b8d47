"""The MoE layer's kernels under `kernels: fused`, against float64 autograd and Python's own sort."""

from functools import partial

import torch

from megatron_patches.kernels import assignments_triton, exchange_triton
from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.experts_fused import fused_experts
from megatron_patches.kernels.experts_triton import HEIGHT
from megatron_patches.kernels.routing import route
from megatron_patches.kernels.shared_expert import SharedExpert
from tests.kernels.cases import check_experts, close, compare, expert_inputs, leaf, plain_experts


def plain_layer(chosen, softmax, x, *weights):
    """The last weight is the router's."""
    logits = (x @ weights[-1].T).gather(1, chosen)
    scores = logits.exp() if softmax else logits.sigmoid()
    if softmax or chosen.shape[1] > 1:
        scores = scores / scores.sum(1, keepdim=True)
    return plain_experts(chosen, x, scores, *weights[:-1])


def layer_inputs(tokens, experts, topk, hidden, width, shared, **kind):
    torch.manual_seed(0)
    x, _, *weights = expert_inputs(tokens, experts, topk, hidden, width, shared, **kind)
    return [x, *weights, leaf(experts, hidden, scale=hidden**-0.5, **kind)]


def layer(topk, softmax, x, fc1, fc2, *rest):
    weights, chosen = route(x, rest[-1], None, topk, softmax)
    return fused_experts(x, chosen, weights, fc1, fc2, SharedExpert(*rest[:-1]) if rest[:-1] else None)


def check_layer(tokens, experts, topk, hidden, width, shared, softmax=False, **kind):
    """With the router, whose backward pass the layer takes over."""
    inputs = layer_inputs(tokens, experts, topk, hidden, width, shared, **kind)
    chosen = route(inputs[0], inputs[-1], None, topk, softmax)[1]
    ours, plain = partial(layer, topk, softmax), partial(plain_layer, chosen, softmax)
    compare(ours, plain, inputs, list(range(1, len(inputs))), kind["dtype"])


def check_frozen_weights(frozen, **kind):
    inputs = layer_inputs(9, 4, 2, 24, 8, 8, **kind)
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    for i in frozen:
        inputs[i].requires_grad_(False)
    upstream, chosen = torch.randn_like(inputs[0]), route(inputs[0], inputs[-1], None, 2)[1]
    layer(2, False, *inputs).backward(upstream)
    plain_layer(chosen, False, *exact).backward(upstream.double())
    for i in set(range(len(inputs))) - set(frozen):
        close(inputs[i].grad, exact[i].grad, kind["dtype"])


def check_router_of_another_input(change, **kind):
    """The layer must leave this router's backward pass to autograd."""
    inputs = layer_inputs(9, 4, 2, 24, 8, 0, **kind)
    chosen = route(change(inputs[0]), inputs[-1], None, 2)[1]

    def ours(x, fc1, fc2, router):
        weights, chosen = route(change(x), router, None, 2)
        return fused_experts(x, chosen, weights, fc1, fc2)

    def plain(x, fc1, fc2, router):
        scores = (change(x) @ router.T).sigmoid().gather(1, chosen)
        return plain_experts(chosen, x, scores / scores.sum(1, keepdim=True), fc1, fc2)

    compare(ours, plain, inputs, [1, 2, 3], kind["dtype"])


def check_sort(tokens, topk, experts, used, device, dtype):
    """Only the last `used` experts are chosen."""
    torch.manual_seed(0)
    chosen = torch.randint(experts - used, experts, (tokens, topk))
    keys, found = chosen.flatten().tolist(), sort_assignments(chosen.to(device), experts, fused=True)
    order, counts = (
        sorted(range(len(keys)), key=keys.__getitem__),
        chosen.flatten().bincount(minlength=experts),
    )
    assert found.order.tolist() == order
    assert found.places().flatten().tolist() == sorted(range(len(keys)), key=order.__getitem__)
    assert found.counts().tolist() == counts.tolist()
    assert found.offsets.tolist() == [0, *counts.cumsum(0).tolist()]


def check_sort_received(ranks, local, most, device, dtype):
    torch.manual_seed(0)
    counts = torch.randint(most, (ranks, local)) * (torch.rand(ranks, local) < 0.7)
    experts = [expert for row in counts.tolist() for expert, count in enumerate(row) for _ in range(count)]
    found, tiles = exchange_triton.sort_received(counts.to(device), len(experts))
    offsets = [0, *counts.sum(0).cumsum(0).tolist()]
    assert found.order.tolist() == sorted(range(len(experts)), key=experts.__getitem__)
    assert found.offsets.tolist() == offsets
    assert [tile for tile in tiles.tolist() if tile[1] < tile[2]] == [
        [expert, first, offsets[expert + 1]]
        for expert in range(local)
        for first in range(offsets[expert], offsets[expert + 1], HEIGHT)
    ]


def check_pack(tokens, topk, hidden, **kind):
    """Against indexing. across_ranks.py sends these rows between ranks."""
    torch.manual_seed(0)
    x, device = torch.randn(tokens, hidden, **kind), kind["device"]
    weights, order = torch.rand(tokens, topk, device=device), torch.randperm(tokens * topk, device=device)
    places = order.argsort().view(tokens, topk)
    rows = exchange_triton.pack(x, places, weights)[0]
    assert rows.values.equal(x[order // topk]) and rows.numbers[:, 0].equal(weights.flatten()[order])
    assert exchange_triton.pack(x, places)[0].buffer.equal(x[order // topk])


MOST = assignments_triton.MOST
CHECKS = {
    "experts, whole blocks": (check_experts, (32, 4, 2, 128, 64, "random", 32, fused_experts)),
    "experts, one a token": (check_experts, (140, 3, 1, 32, 16, "one", 0, fused_experts)),
    "layer, sizes that divide no block": (check_layer, (19, 4, 3, 72, 136, 264)),
    "experts, many rows an expert": (check_experts, (135, 2, 2, 24, 8, "random", 8, fused_experts)),
    "layer, wide, with empty experts": (check_layer, (2, 5, 2, 264, 8, 0)),
    "layer, top-1, no gate": (check_layer, (9, 3, 1, 24, 8, -8)),
    "layer, softmax": (check_layer, (9, 5, 3, 24, 8, 0, True)),
    "layer, a frozen router and fc1s": (check_frozen_weights, ([1, 3, 6],)),
    "layer, frozen fc2s and gate": (check_frozen_weights, ([0, 2, 4, 5],)),
    "layer, a router of another input": (check_router_of_another_input, (torch.neg,)),
    "layer, a router of the detached input": (check_router_of_another_input, (torch.detach,)),
    "sort": (check_sort, (900, 3, 13, 13)),
    "sort, the most rows on one expert": (check_sort, (MOST, 1, 4, 1)),
    "sort, the most rows": (check_sort, (MOST // 3, 3, 6, 5)),
    "sort, too many for the kernel": (check_sort, (MOST + 1, 1, 4, 2)),
    "sort received": (check_sort_received, (3, 5, 600)),
    "sort received, more tiles than runs": (check_sort_received, (2, 1, 9000)),
    "pack": (check_pack, (13, 3, 72)),
}
FULL_SIZE = {
    "layer, Small": (check_layer, (4096, 24, 3, 1024, 384, 384)),
    "layer, Large with few rows": (check_layer, (128, 24, 10, 2048, 512, 512)),
    "sort, Small": (check_sort, (16384, 3, 768, 768)),
    "sort received, Small": (check_sort_received, (8, 96, 90)),
    "pack, Small": (check_pack, (8192, 3, 1024)),
}
