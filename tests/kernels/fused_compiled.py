"""Run by test_fused.py in a process of its own: compiles the kernels of `fused_cases` for an H100.

The arguments name cases. It prints each kernel's shared memory, and the bytes that it spills.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.runtime.jit import JITFunction

from benchmarks.budget.h100 import Driver
from megatron_patches.kernels import backend, loss_triton
from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.experts_fused import fused_experts
from megatron_patches.kernels.routing import route
from megatron_patches.kernels.shared_expert import SharedExpert
from tests.kernels import fused_cases


def compile_only(function, *args, **kwargs):
    kernel = launch(function, *args, **kwargs | {"warmup": True})
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        registers, stack = re.search(
            r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)
        ).groups()
    usage = {"shared": kernel.metadata.shared, "registers": int(registers), "stack": int(stack)}
    built.append({"name": kernel.name, "tensor cores": "mma" in kernel.asm["ptx"], **usage})


def run_ours(ours, plain, inputs, weights, dtype):
    outputs = ours(*inputs, *weights)
    torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))


built, launch = [], JITFunction.run
JITFunction.run, fused_cases.compare = compile_only, run_ours
triton.runtime.driver.set_active(Driver())
backend.uses_triton = lambda x: True


def leaf(*shape):
    weight = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight.main_grad = torch.empty(shape, device="meta")
    return weight


def moe_layer(hidden, width, topk, ranks, tokens):
    x, router = leaf(tokens, hidden), leaf(768, hidden)
    weights, chosen = route(x, router, None, topk)
    assignments, exchange = sort_assignments(chosen, 768, fused=True), None
    if ranks > 1:  # the rows stay where they are
        exchange = types.SimpleNamespace(
            assignments=assignments,
            received_RL=assignments.count_buffer()[1].view(ranks, -1),
            sizes=[[tokens * topk]] * 2,
            send=lambda rows, back: lambda: rows,
        )
    shapes = (2 * width, hidden), (hidden, width)
    shared = SharedExpert(*(leaf(*shape) for shape in shapes), leaf(1, hidden))
    stacks = (leaf(768 // ranks, *shape) for shape in shapes)
    fused_experts(x, chosen, weights, *stacks, shared, exchange).backward(x.detach())


def loss():
    x, factors = leaf(16, 1024), torch.empty(16, device="meta")
    targets = torch.empty_like(factors, dtype=torch.int64)
    loss_triton.cross_entropy(leaf(16, 248_320), targets, True, (factors, targets, factors), x)
    loss_triton.scale_gradient(factors, factors, x)


#: These need no values, so they run on meta tensors.
ON_META = {
    "MoE layer, Small": lambda: moe_layer(1024, 384, 3, ranks=8, tokens=8192),
    "MoE layer, Large": lambda: moe_layer(2048, 512, 10, ranks=8, tokens=4096),
    "MoE layer, Large on one rank": lambda: moe_layer(2048, 512, 10, ranks=1, tokens=4096),
    "loss": loss,
}
for name in sys.argv[1:]:
    if name in ON_META:
        ON_META[name]()
    else:
        check, case = (fused_cases.CHECKS | fused_cases.FULL_SIZE)[name]
        check(*case, device="cpu", dtype=torch.bfloat16)
print(json.dumps(built))
