"""What asynchronous saving needs. Megatron would notice most of it only at the first save."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from megatron.core.dist_checkpointing.strategies import nvrx

from megatron_patches.errors import UserError


def defaults(user: Mapping[str, Any], gpu: bool) -> dict[str, Any]:
    """The flags that make `async_save=true` enough. Without a GPU it goes through shared memory."""
    if not user.get("async_save"):
        return {}
    return {"use_persistent_ckpt_worker": True} | ({} if gpu else {"async_ckpt_use_cpu_shm": True})


def refuse_if_impossible(flags: Mapping[str, Any], gpu: bool) -> None:
    """Refuse what cannot work with the packages that this Python has."""
    needing = [name for name in ("async_save", "ckpt_assume_constant_structure") if flags.get(name)]
    if needing and not (nvrx.has_nvrx_async_support() and find_spec("psutil")):
        off = " ".join(f"megatron.{name}=false" for name in needing)
        raise UserError(
            f"megatron.{needing[0]} needs nvidia-resiliency-ext {nvrx.NVRX_MIN_VERSION} or later and psutil, "
            f"as in the image from docker/Dockerfile. Install them, or set {off}"
        )
    if flags.get("async_save") and not gpu and not flags.get("async_ckpt_use_cpu_shm"):
        raise UserError("Without a GPU, megatron.async_save needs megatron.async_ckpt_use_cpu_shm=true.")
