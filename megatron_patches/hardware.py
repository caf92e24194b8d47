"""Choose the device and the libraries."""

import os
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from megatron_patches.errors import UserError

_GPU_REQUESTS = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
DEVICE_FILES = Path("/dev")


@dataclass(frozen=True)
class Hardware:
    #: The GPU's name; None on a CPU.
    gpu: str | None = None
    transformer_engine: bool = False
    apex: bool = False
    fla: bool = False
    #: False where Transformer Engine is only planned for: Megatron checks its fusions by importing them.
    fusions: bool = True

    def defaults(self) -> dict[str, Any]:
        """Megatron flags that follow from the hardware. `megatron:` can override each."""
        return {
            "distributed_backend": "nccl" if self.gpu else "gloo",
            "bf16": bool(self.gpu),
            "transformer_impl": "transformer_engine" if self.transformer_engine else "local",
            "gdn_kernel_backend": "fla" if self.fla else "torch",
            "apply_rope_fusion": self.transformer_engine and self.fusions,
            "moe_permute_fusion": self.transformer_engine and self.fusions,
            "gradient_accumulation_fusion": self.apex,
            "masked_softmax_fusion": False,
            "no_persist_layer_norm": not self.apex,
            **({} if self.gpu else {"num_workers": 0}),
        }

    def describe(self, args: Any) -> str:
        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
        libraries = {"Transformer Engine": args.transformer_impl != "local", "Apex": self.apex}
        used = ", ".join(name if present else f"no {name}" for name, present in libraries.items())
        fla = ", fla" if args.gdn_kernel_backend == "fla" else ", no fla" if self.gpu else ""
        return (
            f"{args.world_size} x {self.gpu or 'CPU'}, {args.distributed_backend}, {precision}, {used}{fla}"
        )


#: For `plan`: the layers of a job with Transformer Engine, on a machine that has none.
TE_LAYERS = Hardware(transformer_engine=True, fusions=False)


def choose_hardware(device: str, backend: str | None = None) -> Hardware:
    """Choose GPUs if there are any, and the CPU only if it is asked for or nothing points to a GPU."""
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return Hardware()
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        evidence = "device=cuda" if device == "cuda" else "NCCL" if backend == "nccl" else _sign_of_gpus()
        if evidence is None:
            return Hardware()
        cause = "this torch has no CUDA" if torch.version.cuda is None else "torch finds no usable GPU"
        detail = f" ({str(complaints[0].message).splitlines()[0]})" if complaints else ""
        raise UserError(
            f"GPUs are expected ({evidence}), but {cause}{detail}. To train on the CPU, add device=cpu."
        )
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if ranks > gpus:
        raise UserError(
            f"This node has {ranks} ranks and {gpus} GPUs. Lower --nproc-per-node, or add device=cpu."
        )
    return Hardware(
        gpu=torch.cuda.get_device_name(int(os.environ.get("LOCAL_RANK", "0"))),
        transformer_engine=find_spec("transformer_engine") is not None,
        apex=find_spec("fused_weight_gradient_mlp_cuda") is not None,
        fla=find_spec("fla") is not None,
    )


def _sign_of_gpus() -> str | None:
    for name in _GPU_REQUESTS:
        if os.environ.get(name, "") not in ("", "-1", "NoDevFiles"):
            return f"{name}={os.environ[name]}"
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "0")) != "0":
        return f"SLURM_GPUS_ON_NODE={count}"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return None  # they were hidden on purpose
    return next((f"{node} exists" for node in DEVICE_FILES.glob("nvidia[0-9]*")), None)
