"""Run by test_kernels.py in a process of its own: Triton picks its interpreter when it is imported."""

import json
import traceback

import torch
from triton.runtime import interpreter

from megatron_patches.kernels import backend
from tests.kernels.cases import CHECKS

_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor_for_numpy_2(tensor, scope):
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 removed."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def interpret():
    """Send CPU tensors to the Triton kernels."""
    interpreter._patch_lang_tensor = _patch_tensor_for_numpy_2
    backend.uses_triton = lambda x: True


if __name__ == "__main__":
    interpret()
    failures = {}
    for name, (check, case) in CHECKS.items():
        try:
            check(*case, device="cpu", dtype=torch.float32)
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
