"""`kernels: fused`: each kernel alone, and then in Megatron's real loop."""

import json
import os
import subprocess
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu import tune_quickly
from megatron_patches import load_run
from megatron_patches.kernels import delta_rule, gated_norm_triton
from megatron_patches.kernels.gated_residual_cpu import CpuRead, CpuWrite
from megatron_patches.model.recompute import Recomputable
from tests.kernels import fused_cases
from tests.kernels.cases import compare
from tests.kernels.fused_cases import CHECKS, FULL_SIZE
from tests.kernels.interpreted import interpret
from tests.kernels.test_kernels import recurrence
from tests.support.training import CP, DEVICE, EP, PP, TP, start, trained

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # a sigmoid of -100
CPU = {"device": "cpu", "dtype": torch.float32}
GPU = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.matrix)], ids=str
)
def test_in_the_interpreter(monkeypatch, name, dtype):
    interpret(monkeypatch.setattr)
    monkeypatch.setattr(gated_norm_triton, "PROGRAMS", 2)  # so that a program takes several blocks
    check, case = CHECKS[name]
    check(*case, device="cpu", dtype=dtype)


@settings(max_examples=20)
@given(st.integers(2, 40), st.sampled_from([8, 20, 32, 72]), st.booleans())
def test_the_cpus_residual_at_any_size(tokens, hidden, writes):
    fused_cases.check_residual(tokens, hidden, writes, kernels=(CpuRead, CpuWrite), **CPU)


SMALL = ["write and read, Small", "projected norm, Small", "attention inputs", "delta inputs, documents"]
SMALL += ["MoE layer, Small", "loss"]
OTHERS = [
    name for name in CHECKS | FULL_SIZE if not name.startswith(("experts", "layer", "sort", "pack", "loss"))
]


@pytest.mark.parametrize(
    ("names", "count"),
    [
        (SMALL, 23),
        pytest.param(
            [*SMALL, *OTHERS, "MoE layer, Large", "MoE layer, Large on one rank"],
            24,
            marks=pytest.mark.matrix,
        ),
    ],
    ids=["Small", "all"],
)
def test_kernels_compile_for_an_h100(tmp_path, names, count):
    command = [sys.executable, "-m", "tests.kernels.fused_compiled", *names]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    built = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert len({kernel["name"] for kernel in built}) == count
    assert all(kernel["shared"] <= 227 * 1024 for kernel in built)
    products = ("read", "_grouped", "_add_weight")
    assert all(kernel["tensor cores"] for kernel in built if kernel["name"].startswith(products))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS | FULL_SIZE)
def test_on_a_gpu(name):
    check, case = (CHECKS | FULL_SIZE)[name]
    check(*case, **GPU)


def check_shared_key_heads(rule, length, dim, device, dtype):
    torch.manual_seed(0)
    q, k = (
        torch.nn.functional.normalize(torch.randn(2, length, 2, dim, device=device), dim=-1) for _ in "qk"
    )
    v, g, beta = (torch.rand(2, length, 8, *rest, device=device) for rest in ([dim], [], []))
    inputs = [
        q.to(dtype),
        k.to(dtype),
        (v - 0.5).to(dtype),
        -g * torch.logspace(-2, 1.3, 8, device=device),
        beta,
    ]
    heads = torch.arange(8) // 4
    compare(
        lambda *x: rule(*x)[0],
        lambda q, k, *rest: recurrence(q[:, :, heads], k[:, :, heads], *rest),
        *([x.requires_grad_() for x in inputs], [], dtype),
    )


def test_value_heads_that_share_a_key_head():
    check_shared_key_heads(delta_rule.gated_delta_rule, 40, 8, **CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("package", ["fla", "flash_qla"])
def test_the_fastest_delta_rule_on_a_gpu(monkeypatch, package):
    pytest.importorskip(package)
    monkeypatch.setenv("FLA_FLASH_QLA", str(int(package == "flash_qla")))
    tune_quickly()
    check_shared_key_heads(delta_rule.fla_rule(fastest=True), 200, 128, **GPU)


@pytest.mark.parametrize("offloads", [False, True])
def test_an_output_is_freed_and_comes_back_for_the_backward_pass(offloads):
    config = types.SimpleNamespace(cpu_offloading=offloads, fine_grained_activation_offloading=False)
    source, weight = torch.arange(3.0), torch.ones(3, requires_grad=True)
    doubled = 2 * source
    result = weight * doubled
    recomputable = Recomputable(lambda out, x: torch.mul(x, 2, out=out.data), [doubled], [source])
    recomputable.free_until_gradient_of(result, config)
    assert doubled.untyped_storage().nbytes() == 12 * offloads
    held = weakref.ref(source)
    del source, recomputable
    result.sum().backward()
    assert weight.grad.tolist() == [0, 2, 4]
    assert held() is None  # although the graph still exists


NANO = ("megatron.num_layers=2", "megatron.linear_attention_freq=2", "megatron.num_experts=4")
NANO += ("megatron.seq_length=16", "megatron.global_batch_size=4", "megatron.train_iters=1")
NANO += ("megatron.linear_num_key_heads=2", "megatron.eval_iters=0")


class Gradients:
    """The first step's gradients in the parameters' order, and the kernels that ran."""

    def __init__(self, interpreted):
        self.interpreted = interpreted

    def on_setup_start(self, context):
        from triton.runtime.jit import KernelInterface

        if self.interpreted:
            interpret()
        self.result, on_grid = {"kernels": set()}, KernelInterface.__getitem__

        def noting(kernel, grid):
            self.result["kernels"].add(getattr(kernel, "__name__", None))
            return on_grid(kernel, grid)

        KernelInterface.__getitem__ = noting

    def on_train_start(self, context):
        """Norm weights start at zero, which would hide a kernel that ignores them."""
        for chunk in context.model:
            for name, parameter in chunk.named_parameters():
                if "norm" in name and parameter.dim() == 1:
                    parameter.data += 0.3 * torch.arange(parameter.numel()).sin().to(parameter)

    def on_train_step_end(self, context):
        named = [item for chunk in context.model for item in chunk.named_parameters()]
        self.result.setdefault("gradients", [(name, x.main_grad.float().cpu().numpy()) for name, x in named])


def assert_same_training(folder, *overrides, tolerance=2e-4, ranks=1, **options):
    probes = {"auto": Gradients(False), "fused": Gradients(DEVICE == "cpu")}
    started = [
        start(folder / kernels, *NANO, *overrides, f"kernels={kernels}", probe=probe, ranks=ranks, **options)
        for kernels, probe in probes.items()
    ]
    plain, fused = (running.wait().ok().results for running in started)
    plain_run, fused_run = (load_run(folder / kernels) for kernels in probes)
    np.testing.assert_allclose(fused_run.lm_loss, plain_run.lm_loss, rtol=tolerance / 100)
    np.testing.assert_array_equal(fused_run.counts[0], plain_run.counts[0])
    for ours, theirs in zip(fused, plain, strict=True):
        for (name, mine), (same, reference) in zip(ours["gradients"], theirs["gradients"], strict=True):
            assert name == same
            assert np.linalg.norm(mine - reference) <= tolerance * np.linalg.norm(reference) + 1e-7, name
    ran = set().union(*(result["kernels"] for result in fused))
    assert {
        "_sort",
        "_combine_backward",
        "_scale_gradient",
        "_gated_norm_backward",
        "_delta_inputs_backward",
        "_attention_inputs_backward",
    } <= ran


def flags(*names):
    return [f"megatron.{name}" if "=" in name else f"megatron.{name}=true" for name in names]


SHORT_DOCUMENTS = ["data=[]", *flags("mock_data", "vocab_size=6", "tokenizer_type=NullTokenizer")]
MASKED = [*SHORT_DOCUMENTS, *flags("dataloader_inter_document_masking", "reset_position_ids")]
OVERLAPS = flags("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather", "train_iters=2")
SELECTIVE = "recompute_granularity=selective"
#: The ranks, and the settings.
LAYOUTS = {
    "TP with sequence parallelism": (2, [TP]),
    "one rank": (1, []),
    "CP": (2, [CP]),
    "CP with documents": (2, [CP, *MASKED]),
    "documents": (1, MASKED),
    "PP": (2, [PP]),
    "EP with both overlaps": (2, [EP, *OVERLAPS, *flags("ddp_bucket_size=64")]),
    "full recompute": (1, flags("recompute_granularity=full")),
    "recomputed mixers": (1, flags(SELECTIVE, "recompute_modules=[core_attn,gdn]")),
    "a recomputed norm": (1, flags(SELECTIVE, "recompute_modules=[gdn_norm_out]")),
    "a repeated MTP layer": (1, flags("mtp_num_layers=2", "mtp_use_repeated_layer")),
    "qwen3-next": (1, ["architecture=qwen3-next"]),
    "other RoPE": (1, flags("rotary_interleaved", "layernorm_zero_centered_gamma=false")),
    **{name: (1, [f"balancer={name}"]) for name in ("sign", "quantile", "aux_loss")},
    # Its further passes are slow in the interpreter.
    "adaptive": (
        1,
        ["balancer=adaptive", "balancer.calibration=1", *flags("global_batch_size=2", "micro_batch_size=2")],
    ),
}


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.matrix] * (i > 0)) for i, name in enumerate(LAYOUTS)]
)
def test_same_routing_loss_and_gradients(tmp_path, layout):
    ranks, overrides = LAYOUTS[layout]
    assert_same_training(tmp_path, *overrides, ranks=ranks)


@pytest.mark.te
def test_the_same_between_transformer_engines_layers(tmp_path):
    assert_same_training(tmp_path, te=True)


@pytest.mark.matrix
def test_a_run_resumes_under_the_other_setting(tmp_path):
    whole = trained(tmp_path / "whole", *NANO, "megatron.train_iters=2")
    trained(tmp_path / "run", *NANO, "kernels=fused")
    resumed = trained(tmp_path / "run", *NANO, "megatron.train_iters=2")
    np.testing.assert_allclose(resumed.lm_loss, whole.lm_loss, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("documents", [[], MASKED], ids=["whole", "documents"])
def test_the_same_on_a_gpu(tmp_path, documents):
    """Every token takes every expert, so that rounding in bf16 cannot change the routing."""
    wide = flags("hidden_size=128", "linear_key_head_dim=128", "linear_value_head_dim=128", "kv_channels=64")
    dense = flags("moe_router_topk=4", "seq_length=256", "gdn_kernel_backend=fla")
    assert_same_training(tmp_path, *wide, *dense, *documents, tolerance=0.1)
