"""Given the documents' bounds, each operator returns what it returns for each document alone."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.kernels import delta_rule
from megatron_patches.kernels.attention import attend_within_documents
from tests.support.training import DEVICE

HEADS, WIDTH = 2, 4
#: Documents that end inside, at and just past the delta rule's chunks, and empty ones.
LENGTHS = st.lists(st.sampled_from([0, 1, 2, 3, 7, 31, 32, 33, 70]), min_size=1, max_size=5).filter(any)


def random(*shape):
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def two_rows(lengths):
    """The second row has the first one's documents in reverse."""
    both = [*lengths, *reversed(lengths)]
    return both, torch.tensor([0, *itertools.accumulate(both)], dtype=torch.int32, device=DEVICE)


def each_alone(function, lengths, *inputs):
    parts = zip(*(x.flatten(0, 1).split(lengths) for x in inputs), strict=True)
    return torch.cat([function(*part) for part in parts if len(part[0])])


def assert_same_with_gradients(ours, expected, inputs):
    torch.testing.assert_close(ours.reshape(expected.shape), expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y.reshape(weights.shape), inputs, weights) for y in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def recurrence(q, k, v, g, beta):
    state, outs = q.new_zeros(HEADS, WIDTH, WIDTH), []
    for t in range(len(q)):
        state = state * g[t].exp()[:, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outs.append(torch.einsum("hk,hkv->hv", q[t], state) / WIDTH**0.5)
    return torch.stack(outs)


def rule_inputs(length):
    q, k, v = (random(2, length, HEADS, WIDTH) for _ in range(3))
    g, beta = (random(2, length, HEADS) for _ in range(2))
    return q, F.normalize(k, dim=-1), v, -0.05 * g.sigmoid(), beta.sigmoid()


@given(LENGTHS)
def test_the_delta_rule_forgets_at_each_boundary(lengths):
    torch.manual_seed(0)
    inputs, (both, cu_seqlens) = rule_inputs(sum(lengths)), two_rows(lengths)
    ours, _ = delta_rule.gated_delta_rule(*inputs, cu_seqlens=cu_seqlens)
    assert_same_with_gradients(ours, each_alone(recurrence, both, *inputs), inputs)

    first = next(filter(None, lengths))
    changed = [
        torch.cat((new[:, :first], x[:, first:]), 1)
        for new, x in zip(rule_inputs(first), inputs, strict=True)
    ]
    after, _ = delta_rule.gated_delta_rule(*changed, cu_seqlens=cu_seqlens)
    assert torch.equal(after[0, first:], ours[0, first:]) and not torch.equal(after[0], ours[0])


@given(LENGTHS)
def test_the_convolution_starts_anew_in_each_document(lengths):
    torch.manual_seed(0)
    x, weight, bias = random(2, sum(lengths), 6), random(6, WIDTH), random(6)

    def convolve(document):
        return F.silu((F.pad(document, (0, 0, WIDTH - 1, 0)).unfold(0, WIDTH, 1) * weight).sum(-1) + bias)

    both, cu_seqlens = two_rows(lengths)
    ours, _ = delta_rule.causal_conv1d(x, weight, bias, cu_seqlens=cu_seqlens)
    assert_same_with_gradients(ours, each_alone(convolve, both, x), (x, weight, bias))


@given(LENGTHS, st.data())
def test_attention_equals_a_dense_mask_for_any_spans_of_queries(lengths, data):
    torch.manual_seed(0)
    total = sum(lengths)
    cuts = sorted(data.draw(st.sets(st.integers(0, total), min_size=2, max_size=6)))
    spans = list(itertools.pairwise(cuts))[::2]
    own = [position for span in spans for position in range(*span)]
    query, key, value = (
        random(total, 2 * HEADS, WIDTH),
        random(total, HEADS, WIDTH),
        random(total, HEADS, WIDTH),
    )

    document = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))
    scores = 0.3 * torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1))
    weights = scores.where((document[:, None] == document).tril(), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1))[own]
    ours = attend_within_documents(query[own], key, value, lengths, spans, 0.0, 0.3)
    assert_same_with_gradients(ours, expected, (query, key, value))


@pytest.mark.parametrize("option", [{"initial_state": torch.zeros(1)}, {"output_final_state": True}])
def test_an_option_that_is_not_implemented_is_refused(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        delta_rule.gated_delta_rule(*rule_inputs(3), **option)
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        delta_rule.causal_conv1d(random(1, 3, 6), random(6, WIDTH), None, **option)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["fla", "kda"])
def test_flas_kernels_forget_at_each_boundary(kernel):
    ops = pytest.importorskip("fla.ops.gated_delta_rule")
    torch.manual_seed(0)
    lengths, cu_seqlens = two_rows([1, 70, 33, 2])
    q, k, v = (F.normalize(torch.randn(1, sum(lengths), HEADS, 64, device=DEVICE), dim=-1) for _ in range(3))
    g, beta = -0.05 * torch.rand_like(q[..., 0]), torch.rand_like(q[..., 0])
    rule = delta_rule.gated_delta_rule_by_kda if kernel == "kda" else ops.chunk_gated_delta_rule
    theirs, _ = rule(q.bfloat16(), k.bfloat16(), v.bfloat16(), g, beta, cu_seqlens=cu_seqlens)
    expected, _ = delta_rule.gated_delta_rule(q, k, v, g, beta, cu_seqlens=cu_seqlens)
    assert (theirs - expected).norm() < 0.03 * expected.norm()
