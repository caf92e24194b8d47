import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu import tune_quickly
from megatron_patches.kernels import delta_rule, loss
from megatron_patches.kernels.experts import routed_experts
from tests.kernels import cases
from tests.kernels.cases import CHECKS, close

GPU = {"device": "cuda", "dtype": torch.bfloat16}


def run_module(name, **env):
    done = subprocess.run([sys.executable, "-m", name], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reference(name, dtype):
    check, case = CHECKS[name]
    check(*case, device="cpu", dtype=dtype)


@given(st.integers(1, 60), st.integers(4, 30), st.integers(1, 3), st.sampled_from([8, 20]))
def test_reference_experts_at_any_size(tokens, experts, topk, hidden):
    cases.check_experts(tokens, experts, topk, hidden, 6, "random", device="cpu", dtype=torch.float32)


def test_loss_over_several_chunks():
    cases.check_loss(2 * loss.MIN_CHUNK + 7, 50, 8, device="cpu", dtype=torch.float32)


def test_loss_refuses_unequal_token_weights():
    x = torch.randn(4, 8, requires_grad=True)
    losses, _ = loss.linear_cross_entropy(x, torch.randn(10, 8), torch.arange(4))
    with pytest.raises(RuntimeError, match="one weight for all"):
        losses.backward(torch.tensor([1.0, 1.0, 2.0, 1.0]))


def test_triton_kernels_in_the_interpreter():
    failures = run_module("tests.kernels.interpreted", TRITON_INTERPRET="1")
    assert failures == dict.fromkeys(CHECKS)


def test_triton_kernels_compile_for_an_h100(tmp_path):
    built = run_module("tests.kernels.compiled", TRITON_CACHE_DIR=str(tmp_path))
    assert len({name for name, *_ in built}) >= 9
    assert all(shared <= 227 * 1024 for _, shared, _ in built)
    assert all(tensor_cores for name, _, tensor_cores in built if name == "_grouped_product")


def recurrence(q, k, v, g, beta):
    """The gated delta rule one token at a time, as its paper states it."""
    state, outputs = q.new_zeros(*q[:, 0].shape, v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        surprise = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], surprise)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 1)


def check_delta_rule(rule, length, dim, device, dtype):
    torch.manual_seed(0)
    shape = (2, length, 4)
    q, k = (F.normalize(torch.randn(*shape, dim, device=device), dim=-1).to(dtype) for _ in range(2))
    decay_rates = torch.tensor([0.01, 0.3, 3, 20], device=device)  # the initialisation reaches 20
    inputs = [
        q,
        k,
        torch.randn_like(q),
        -torch.rand(shape, device=device) * decay_rates,
        torch.rand(shape, device=device),
    ]
    cases.compare(lambda *x: rule(*x)[0], recurrence, [x.requires_grad_() for x in inputs], [], dtype)


@pytest.mark.parametrize("length", [5, 64, 75])
def test_delta_rule(length):
    check_delta_rule(delta_rule.gated_delta_rule, length, 8, "cpu", torch.float32)


def test_convolution_is_causal():
    x, weight = torch.randn(2, 9, 6), torch.randn(6, 4)
    padded = F.pad(x.double(), (0, 0, 3, 0))
    expected = F.silu(sum(padded[:, tap : tap + 9] * weight[:, tap] for tap in range(4)))
    close(delta_rule.causal_conv1d(x, weight, None)[0], expected, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_a_gpu(name, dtype):
    check, case = CHECKS[name]
    check(*case, device="cuda", dtype=dtype)


@pytest.mark.gpu
def test_at_the_small_models_size_on_a_gpu():
    cases.check_experts(4096, 24, 3, 1024, 384, "random", **GPU)
    cases.check_experts(256, 24, 3, 1024, 384, "random", **GPU)
    cases.check_route(4096, 768, 3, 1024, True, **GPU)
    cases.check_loss(1100, 248_320, 1024, **GPU)


@pytest.mark.gpu
def test_flas_delta_rule_on_a_gpu():
    pytest.importorskip("fla")
    tune_quickly()
    check_delta_rule(delta_rule.fla_rule(fastest=False), 200, 128, **GPU)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(64, 2800), (2**21 + 64, 2)], ids=["weights", "tokens"])
def test_offsets_past_2_to_the_31_on_a_gpu(tokens, experts):
    """The last 64 tokens go to the last expert, and must get what they get alone."""
    torch.manual_seed(0)
    torch.cuda.empty_cache()
    x, fc1, fc2 = (
        torch.empty(shape, **GPU).normal_(std=0.05).requires_grad_()
        for shape in ((tokens, 1024), (experts, 768, 1024), (experts, 1024, 384))
    )
    assert max(x.numel(), fc1.numel()) > 2**31
    chosen = torch.zeros(tokens, 1, dtype=torch.int64, device="cuda")
    chosen[-64:] = experts - 1
    alone = [part.detach().clone().requires_grad_() for part in (x[-64:], fc1[-1:], fc2[-1:])]
    outputs = []
    for (x_, fc1_, fc2_), chosen_ in (((x, fc1, fc2), chosen), (alone, chosen[-64:] * 0)):
        out = routed_experts(x_, chosen_, torch.ones_like(chosen_).float(), fc1_, fc2_)
        out.backward(x_.detach())
        outputs.append([out[-64:], x_.grad[-64:], fc1_.grad[-1], fc2_.grad[-1]])
    for large, small in zip(*outputs, strict=True):
        close(large, small.double(), torch.bfloat16)
