"""Imported once by the fork server of the ranks that run Transformer Engine's Python on a CPU.

TE's installed files stay as they are. These ranks see what NVIDIA's container has, but for the GPU and fla.
"""

import functools
import importlib
import os
import sys
import types
import warnings
from unittest import mock

import torch

from megatron_patches import hardware
from tests.support.te import FOLDER, extension

warnings.simplefilter("ignore")
sys.path.append(str(FOLDER))
# TE's switches for a package without its native library, and for attention without its softmax kernels.
ENVIRONMENT = {"NVTE_PROJECT_BUILDING": "1", "NVTE_MASKED_SOFTMAX_FUSION": "0", "TRITON_INTERPRET": "1"}
os.environ.update(ENVIRONMENT)


def _stand_in(name, **members):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(members)


def _interpret_triton():
    """TE permutes tokens in Triton, and Megatron rotates latent attention. The interpreter cannot tune."""
    import triton  # only now: it reads TRITON_INTERPRET

    from tests.support.interpreter import allow_numpy_2_4

    def first_of(configs, **options):
        return triton.heuristics({name: lambda _, n=size: n for name, size in configs[0].kwargs.items()})

    triton.autotune = first_of
    allow_numpy_2_4()


def _import_te():
    """`transformer_engine.pytorch` loads its extension by path, so that function is replaced first."""
    sys.modules["transformer_engine_torch"] = extension
    sys.modules["transformer_engine.pytorch.onnx_extensions"] = mock.Mock()  # it needs onnxscript
    sys.modules["transformer_engine.jax"] = sys.modules["transformer_engine.pytorch"] = None
    import transformer_engine.common

    del sys.modules["transformer_engine.pytorch"]
    transformer_engine.common.load_framework_extension = lambda framework: None
    import transformer_engine.pytorch

    transformer_engine.pytorch.cpp_extensions.__getattr__ = functools.partial(getattr, extension)


def _pass_for_cuda():
    """To TE's own code, and to no other, every tensor is on one H100."""

    def te_asks(*tensor):
        return sys._getframe(1).f_globals["__name__"].startswith("transformer_engine.")

    torch.Tensor.is_cuda, torch.cuda.is_available = property(te_asks), te_asks
    answers = {"devices_match": True, "get_device_compute_capability": (9, 0), "get_sm_count": 132}
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and isinstance(module, types.ModuleType):
            for function in answers.keys() & vars(module).keys():
                setattr(module, function, lambda *args, _answer=answers[function]: _answer)


def _add_weight_gradient(inputs, grad, main_grad):
    """Apex's one kernel that a default run calls: for an output layer of Megatron's own."""
    main_grad += grad.flatten(0, -2).float().T @ inputs.flatten(0, -2).float()


_interpret_triton()
_import_te()
_stand_in("fused_weight_gradient_mlp_cuda", wgrad_gemm_accum_fp32=_add_weight_gradient)
hardware.choose_hardware = lambda *request: hardware.Hardware(transformer_engine=True, apex=True)

importlib.import_module("tests.support.preload")
_pass_for_cuda()
