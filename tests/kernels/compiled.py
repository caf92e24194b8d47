"""Run by test_kernels.py in a process of its own: compiles each kernel for an H100, without one."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from megatron_patches.kernels import backend
from megatron_patches.kernels.experts import routed_experts
from megatron_patches.kernels.loss import cross_entropy
from megatron_patches.kernels.routing import route
from megatron_patches.kernels.shared_expert import SharedExpert


class H100:
    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))


def compile_only(function, *args, **kwargs):
    kernel = launch(function, *args, **kwargs | {"warmup": True})
    built.append([kernel.name, kernel.metadata.shared, "wgmma" in kernel.asm["ptx"]])


built, launch = [], JITFunction.run
JITFunction.run = compile_only
triton.runtime.driver.set_active(H100())
backend.uses_triton = lambda x: True


def empty(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


for tokens in (16, 256):  # few and many rows an expert
    chosen, weights = torch.zeros(tokens, 3, dtype=torch.int64), torch.ones(tokens, 3, requires_grad=True)
    routed_experts(
        empty(tokens, 1024), chosen, weights, empty(2, 768, 1024), empty(2, 1024, 384)
    ).sum().backward()
x, shared = empty(256, 1024), SharedExpert(empty(768, 1024), empty(1024, 384), empty(1, 1024))
routed_experts(x, chosen, weights, empty(2, 768, 1024), empty(2, 1024, 384), shared).sum().backward()
route(empty(16, 1024), empty(768, 1024), torch.zeros(768), 3)[0].sum().backward()
route(empty(16, 1024), empty(256, 1024), torch.zeros(256), 8, True, (8, 4))[0].sum().backward()
cross_entropy(empty(2, 248_320), torch.zeros(2, dtype=torch.int64), gradient=True)
print(json.dumps(built))
