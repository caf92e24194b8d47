"""The backward passes that are written out for a CPU, against float64 autograd."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.kernels import delta_rule, norm_cpu
from megatron_patches.kernels.argmax import top_indices
from tests.kernels.cases import compare, leaf
from tests.kernels.test_kernels import recurrence

CPU = {"device": "cpu", "dtype": torch.float32}


def unit(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def gates(*shape):
    """Log decays from slow to faster than the initialisation's, and write strengths."""
    g = -torch.rand(*shape, 4) * torch.tensor([0.01, 0.3, 3, 40])
    return g.requires_grad_(), torch.rand(*shape, 4, requires_grad=True)


@given(
    st.integers(1, 3),
    st.integers(2, 70),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([(8, 8), (3, 5), (24, 6)]),
)
def test_the_rule_normalises_its_queries_and_keys(batch, length, key_heads, dims):
    torch.manual_seed(0)
    q, k = (leaf(batch, length, key_heads, dims[0], scale=scale, **CPU) for scale in (3, 1e-3))

    def ours(*inputs):
        return delta_rule.gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]

    def plain(q, k, *rest):
        return recurrence(*(unit(x).repeat_interleave(4 // key_heads, 2) for x in (q, k)), *rest)

    compare(
        ours, plain, [q, k, leaf(batch, length, 4, dims[1], **CPU), *gates(batch, length)], [], torch.float32
    )


def test_a_fast_decay_keeps_its_small_gradient():
    torch.manual_seed(0)
    q, k, v = (unit(torch.randn(2, 40, 4, 8)) for _ in range(3))
    g, beta = (-10 - torch.rand(2, 40, 4)).requires_grad_(), torch.rand(2, 40, 4)
    compare(
        lambda g: delta_rule.gated_delta_rule(q, k, v, g, beta)[0],
        lambda g: recurrence(q.double(), k.double(), v.double(), g, beta.double()),
        [g],
        [],
        torch.float32,
    )


def test_the_rule_that_a_gpu_differentiates_by_autograd():
    torch.manual_seed(0)
    q, k, v = (unit(torch.randn(2, 48, 4, 8)).requires_grad_() for _ in range(3))

    def ours(q, k, v, g, beta):
        inputs = q * 8**-0.5, k, v, g[..., None], beta[..., None]
        chunks = (x.unflatten(1, (3, 16)).permute(1, 0, 3, 2, 4).flatten(1, 2) for x in inputs)
        out = delta_rule.rule_on_chunks(*chunks, None)
        return out.unflatten(1, (2, 4)).permute(1, 0, 3, 2, 4).flatten(1, 2)

    compare(ours, recurrence, [q, k, v, *gates(2, 48)], [], torch.float32)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_convolution_of_a_slice_with_time_first(batch, length, width, has_bias):
    torch.manual_seed(0)

    def ours(x, weight, bias=None):
        return delta_rule.causal_conv1d(x.transpose(0, 1)[..., :6], weight, bias)[0]

    def plain(x, weight, bias=None):
        padded = F.pad(x[..., :6].permute(1, 2, 0), (width - 1, 0))
        return F.silu(F.conv1d(padded, weight[:, None], bias, groups=6)).mT

    inputs = [leaf(length, batch, 10, **CPU), leaf(6, width, **CPU), leaf(6, **CPU)]
    compare(ours, plain, inputs[: 2 + has_bias], [], torch.float32)


@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_rms_norm(size):
    torch.manual_seed(0)
    compare(
        lambda x, scale: norm_cpu.rms_norm(x[..., :7], scale, 1e-6),
        lambda x, scale: F.rms_norm(x[..., :7], (7,), scale, 1e-6),
        [leaf(5, 3, 9, scale=size, **CPU), leaf(7, **CPU)],
        [],
        torch.float32,
    )


@given(st.integers(0, 9), st.integers(1, 12), st.booleans())
def test_top_indices_are_torchs(rows, k, transposed):
    torch.manual_seed(0)
    values = torch.randn(20, rows).T if transposed else torch.randn(rows, 20)
    assert torch.equal(top_indices(values.clone(), k), values.topk(k).indices)
