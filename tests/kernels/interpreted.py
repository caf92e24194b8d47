"""Triton's interpreter for the kernels. As a program, it runs the checks of `cases.py` in it."""

import functools
import json
import traceback

import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from megatron_patches.kernels import backend
from tests.kernels.cases import CHECKS
from tests.support.interpreter import allow_numpy_2_4

_interpreted = functools.cache(interpreter.InterpretedFunction)


def interpret(patch=setattr):
    """Send CPU tensors to the Triton kernels, with or without TRITON_INTERPRET."""
    allow_numpy_2_4()
    patch(JITFunction, "run", _launch)
    patch(
        JITFunction,
        "__call__",
        lambda helper, *args, **kwargs: _interpreted(helper.fn).rewrite()(*args, **kwargs),
    )
    patch(backend, "uses_triton", lambda x: True)


def _launch(kernel, *args, **kwargs):
    """Triton would patch its language anew at each call of a helper, which takes most of the time."""
    scope = interpreter._patch_lang(tl.sum.fn)
    try:
        return _interpreted(kernel.fn).run(*args, **kwargs)
    finally:
        scope.restore()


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
