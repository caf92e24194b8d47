"""Each kernel against plain float64 autograd. The same checks run on the torch reference, in Triton's
interpreter and on a GPU."""

from functools import partial

import torch
import torch.nn.functional as F

from megatron_patches.kernels.experts import routed_experts
from megatron_patches.kernels.loss import linear_cross_entropy
from megatron_patches.kernels.routing import route
from megatron_patches.kernels.shared_expert import SharedExpert

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

# tokens, experts, top-K, hidden, width, loads, the shared expert's width
EXPERT_CASES = {
    "whole blocks": (96, 4, 2, 128, 64, "random"),
    "sizes that divide no block": (37, 7, 3, 72, 40, "random"),
    "empty experts": (5, 24, 2, 32, 16, "random"),
    "all tokens on one expert": (300, 3, 1, 32, 16, "one"),
    "many rows an expert": (420, 3, 2, 40, 24, "random"),
    "no tokens": (0, 4, 1, 32, 16, "random"),
    "with a shared expert": (37, 7, 3, 72, 40, "random", 24),
    "with a shared expert that has no gate": (9, 3, 2, 24, 8, "random", -16),
}
# tokens, experts, top-K, hidden, with a bias
ROUTE_CASES = {
    "top-3 of 768": (9, 768, 3, 32, True),
    "top-10": (70, 20, 10, 136, True),
    "top-1": (8, 5, 1, 24, False),
}
# tokens, vocabulary, hidden
LOSS_CASES = {"one block": (13, 100, 24), "several blocks": (5, 40_008, 16)}


def close(actual, expected, dtype):
    assert actual.shape == expected.shape
    error = (actual.double() - expected).norm()
    assert error <= TOLERANCE[dtype] * expected.norm(), f"{error:.3g} of {expected.norm():.3g}"


def leaf(*shape, scale=1.0, device, dtype):
    return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()


def compare(ours, plain, inputs, buffered, dtype, upstream=None):
    """`buffered` inputs get a Megatron-style `main_grad`, which already holds something."""
    before = [torch.randn_like(inputs[i], dtype=torch.float32) for i in buffered]
    for i, start in zip(buffered, before, strict=True):
        inputs[i].main_grad = start.clone()
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    out, expected = ours(*inputs), plain(*exact)
    close(out, expected, dtype)
    upstream = torch.randn_like(out) if upstream is None else upstream
    out.backward(upstream)
    expected.backward(upstream.double())
    for i, (tensor, reference) in enumerate(zip(inputs, exact, strict=True)):
        grad = tensor.main_grad.double() - before[buffered.index(i)] if i in buffered else tensor.grad
        close(grad, reference.grad, dtype)


def plain_experts(chosen, x, weights, fc1, fc2, *shared):
    gate, up = torch.einsum("th,efh->tef", x, fc1).chunk(2, -1)
    dense = weights.new_zeros(len(x), len(fc1)).scatter(1, chosen, weights)
    out = torch.einsum("tef,ehf->th", F.silu(gate) * up * dense[..., None], fc2)
    if not shared:
        return out
    gate, up = F.linear(x, shared[0]).chunk(2, -1)
    return out + F.linear(F.silu(gate) * up, shared[1]) * (
        F.linear(x, shared[2]).sigmoid() if shared[2:] else 1
    )


def expert_inputs(tokens, experts, topk, hidden, width, shared, **kind):
    """x, the routing weights, fc1, fc2, and the weights of a shared expert that is `shared` wide.

    With a negative width it has no gate.
    """
    shapes = [(experts, 2 * width, hidden), (experts, hidden, width)]
    shapes += [(2 * abs(shared), hidden), (hidden, abs(shared))] * (shared != 0) + [(1, hidden)] * (
        shared > 0
    )
    return [
        leaf(tokens, hidden, **kind),
        torch.rand(tokens, topk, device=kind["device"], requires_grad=True),
        *(leaf(*shape, scale=shape[-1] ** -0.5, **kind) for shape in shapes),
    ]


def check_experts(tokens, experts, topk, hidden, width, loads, shared=0, mix=routed_experts, **kind):
    torch.manual_seed(0)
    chosen = torch.rand(tokens, experts, device=kind["device"]).topk(topk).indices
    if loads == "one":
        chosen.fill_(experts - 1)

    def ours(x, weights, fc1, fc2, *rest):
        return mix(x, chosen, weights, fc1, fc2, SharedExpert(*rest) if rest else None)

    inputs = expert_inputs(tokens, experts, topk, hidden, width, shared, **kind)
    compare(ours, partial(plain_experts, chosen), inputs, list(range(2, len(inputs))), kind["dtype"])


def check_route(tokens, experts, topk, hidden, biased, **kind):
    torch.manual_seed(0)
    inputs = [leaf(tokens, hidden, **kind), leaf(experts, hidden, scale=hidden**-0.5, **kind)]
    bias = torch.randn(experts, device=kind["device"]) * 0.1 - 2 if biased else None  # negative sums too
    weights, chosen = route(*inputs, bias, topk)
    keys = torch.sigmoid(inputs[0].double() @ inputs[1].double().T) + (0 if bias is None else bias)
    torch.testing.assert_close(keys.gather(1, chosen), keys.topk(topk).values, atol=1e-6, rtol=0)
    assert weights.dtype == torch.float32 and (chosen.sort().values.diff() > 0).all()

    def plain(x, weight):
        scores = torch.sigmoid(x @ weight.T).gather(1, chosen)
        return scores / scores.sum(-1, keepdim=True) if topk > 1 else scores

    compare(lambda *both: route(*both, bias, topk)[0], plain, inputs, [1], kind["dtype"])


def check_route_of_recipe(experts, topk, softmax, groups, kept, **kind):
    torch.manual_seed(0)
    inputs = [leaf(6, 16, **kind), leaf(experts, 16, scale=0.25, **kind)]
    bias = torch.randn(experts, device=kind["device"]) * 0.1 - 2
    recipe = (bias, topk, softmax, (groups, kept))
    chosen, logits = route(*inputs, *recipe)[1], inputs[0].double() @ inputs[1].double().T
    size = experts // groups
    for keys, found in zip(
        ((logits / 4 if softmax else logits.sigmoid()) + bias).tolist(), chosen, strict=True
    ):
        merits = [sum(sorted(keys[group * size :][:size])[-(topk // kept) :]) for group in range(groups)]
        allowed = [each for each in range(experts) if merits[each // size] >= sorted(merits)[-kept]]
        assert found.tolist() == sorted(allowed, key=keys.__getitem__, reverse=True)[:topk]

    def plain(x, weight):
        scores = ((x @ weight.T).softmax(-1) if softmax else torch.sigmoid(x @ weight.T)).gather(1, chosen)
        return scores / scores.sum(-1, keepdim=True)

    compare(lambda *both: route(*both, *recipe)[0], plain, inputs, [1], kind["dtype"])


def check_ties_and_nans(**kind):
    x, weight = torch.zeros(4, 16, **kind), torch.ones(12, 16, **kind)
    x[3] = torch.nan
    for recipe in ((), (True, (3, 1))):
        weights, chosen = route(x, weight, torch.zeros(12, device=kind["device"]), 3, *recipe)
        assert (chosen.sort().values.diff() > 0).all() and chosen.min() >= 0 and chosen.max() < 12
        torch.testing.assert_close(weights[:3], torch.full_like(weights[:3], 1 / 3))
        assert weights[3].isnan().all()  # so that the loss shows it


def check_loss(tokens, vocabulary, hidden, fused=False, **kind):
    torch.manual_seed(0)
    inputs = [leaf(tokens, hidden, **kind), leaf(vocabulary, hidden, scale=hidden**-0.5, **kind)]
    targets = torch.randint(vocabulary, (tokens,), device=kind["device"])
    targets[0], targets[1], targets[2] = -1, 0, vocabulary - 1
    upstream = torch.where(targets >= 0, 0.37, 5.0)  # what reaches a left-out token must not matter
    compare(
        lambda *both: linear_cross_entropy(*both, targets, fused=fused)[0],
        lambda x, weight: F.cross_entropy(x @ weight.T, targets, ignore_index=-1, reduction="none"),
        *(inputs, [1], kind["dtype"], upstream),
    )
    with torch.no_grad():
        logits = inputs[0] @ inputs[1].T
        predicted = logits.gather(1, linear_cross_entropy(*inputs, targets)[1][:, None])
    close(predicted.squeeze(1), logits.amax(-1).double(), kind["dtype"])


def check_loss_with_huge_late_logits(**kind):
    """The last block's logits are 200 above the first's, far past what `exp` can hold."""
    x = torch.ones(3, 16, **kind).requires_grad_()
    weight = torch.randint(-2, 3, (20_000, 16), device=kind["device"]).to(kind["dtype"]) * (
        torch.arange(16, device=kind["device"]) < 2
    )
    weight[-3:] = 200 * (torch.arange(16, device=kind["device"]) == 15)
    targets = torch.tensor([5, 19_999, 10_000], device=kind["device"])
    compare(
        lambda *both: linear_cross_entropy(*both, targets)[0],
        lambda x, weight: F.cross_entropy(x @ weight.T, targets, reduction="none"),
        *([x, weight.requires_grad_()], [1], kind["dtype"], torch.ones(3, device=kind["device"])),
    )


CHECKS = {
    "loss, huge late logits": (check_loss_with_huge_late_logits, ()),
    **{f"experts, {name}": (check_experts, case) for name, case in EXPERT_CASES.items()},
    **{f"router, {name}": (check_route, case) for name, case in ROUTE_CASES.items()},
    "router, softmax": (check_route_of_recipe, (12, 3, True, 1, 1)),
    "router, softmax in groups": (check_route_of_recipe, (12, 3, True, 3, 2)),
    "router, DeepSeek's groups": (check_route_of_recipe, (40, 4, False, 5, 2)),
    "router, ties and NaN": (check_ties_and_nans, ()),
    **{f"loss, {name}": (check_loss, case) for name, case in LOSS_CASES.items()},
}
