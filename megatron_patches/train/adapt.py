"""Adapt Megatron to what this machine lacks."""

import sys

from megatron_patches.compat import adam, allocator, latent, no_apex, no_gpu, no_te, te_weights, upstream
from megatron_patches.compat.patch import require_supported_megatron
from megatron_patches.hardware import Hardware


def adapt_megatron(hardware: Hardware, device: str = "cpu") -> None:
    """Import Megatron, and apply the patches that this machine needs."""
    if not hardware.gpu:
        # Megatron uses these whenever they import, and they only work on a GPU.
        for library in ("transformer_engine", "apex", "amp_C", "fla"):
            sys.modules.setdefault(library, None)  # type: ignore[arg-type]
    require_supported_megatron()
    if not hardware.gpu:
        no_gpu.run_without_gpu(device)
        allocator.keep_freed_memory()
    from megatron_patches.model.linear import NormLinearWeights, ReplicatedLinear
    from megatron_patches.model.norm import RMSNorm

    no_te.run_without_te(RMSNorm)
    no_apex.accumulate_gradients_without_apex()
    latent.run_latent_layers_without_te(ReplicatedLinear)
    if device == "meta":
        te_weights.build_te_layers_as_weights(ReplicatedLinear, NormLinearWeights)
    upstream.read_indices_of_newer_versions()
    upstream.skip_compiling_prebuilt_helpers()
    adam.adapt_adam()
    no_te.supply_delta_net_operators(hardware.fla)
