"""Run by test_fused.py in a process of its own: compiles the kernels of `fused_cases` for an H100.

The arguments name cases. It prints each kernel's shared memory, and the bytes that it spills.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.runtime.jit import JITFunction

from benchmarks.budget.h100 import Driver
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
for name in sys.argv[1:]:
    check, case = (fused_cases.CHECKS | fused_cases.FULL_SIZE)[name]
    check(*case, device="cpu", dtype=torch.bfloat16)
print(json.dumps(built))
