"""What each rank runs on, and whether all run on the same."""

import ctypes
import hashlib
import importlib
import json
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

import megatron_patches
from megatron_patches.check.lines import Line, by_value, name_ranks, verdict
from megatron_patches.config import Config
from megatron_patches.hardware import Hardware

_CONFIG = "the config's hash"


def installed(config: Config, hardware: Hardware) -> dict[str, str | None]:
    """The versions that this process has imported; None for what it lacks. Megatron must be adapted."""

    def imported(module: str, is_used: bool = True) -> str | None:
        return str(importlib.import_module(module).__version__) if is_used else None

    gpu = hardware.gpu
    return {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "GPU": gpu,
        "driver": gpu and _driver(),
        "CUDA": gpu and torch.version.cuda,
        "cuDNN": gpu and str(torch.backends.cudnn.version()),
        "NCCL": gpu and ".".join(map(str, torch.cuda.nccl.version())),
        "Triton": imported("triton"),
        "megatron-core": imported("megatron.core"),
        "Transformer Engine": _distribution("transformer_engine") if hardware.transformer_engine else None,
        "Apex": _distribution("apex") if hardware.apex else None,
        "fla": imported("fla", hardware.fla),
        "id-balancing": f"{megatron_patches.__version__} ({_source_hash()})",
        _CONFIG: _hash(json.dumps(config.to_tree(), sort_keys=True, default=str).encode()),
    }


def judge(versions: Sequence[dict[str, str | None]], hosts: Sequence[str]) -> Line:
    faults = []
    for name in dict.fromkeys(name for found in versions for name in found):
        (usual, most), *odd = by_value({rank: found.get(name) for rank, found in enumerate(versions)})
        faults += [
            f"{name} is {value or 'missing'} for {name_ranks(ranks, hosts)}, "
            f"but {usual or 'missing'} for {name_ranks(most, hosts)}"
            for value, ranks in odd
        ]
    shown = (
        f"{name} {value}" for name, value in versions[0].items() if value and name not in ("GPU", _CONFIG)
    )
    return verdict("versions", faults, ", ".join(shown))


def _distribution(name: str) -> str:
    return next((found.version for found in metadata.distributions(name=name)), "of no known version")


def _driver() -> str:
    """From NVML, the driver's own library. CUDA tells only the newest CUDA that the driver supports."""
    try:
        nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
    except OSError:  # a container with only the driver's compute libraries
        return "unknown"
    failed = nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(text, len(text))
    return "unknown" if failed else text.value.decode()


def _source_hash() -> str:
    """Two checkouts can differ under one version number."""
    files = sorted(Path(megatron_patches.__file__).parent.rglob("*.py"))
    return _hash(b"".join(file.read_bytes() for file in files))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
