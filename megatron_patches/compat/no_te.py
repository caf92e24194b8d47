"""Run Megatron without Transformer Engine, Apex or fla, on a CPU or a GPU."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_patches.compat.patch import around, replace


@functools.cache
def run_without_te(rms_norm: type) -> None:
    replace_rms_norm(rms_norm)
    allow_mtp_without_te()


def replace_rms_norm(norm: type) -> None:
    """Use `norm` as RMSNorm. Megatron's torch norm refuses zero-centring and sequence parallelism."""
    from megatron.core.models.backends import LocalSpecProvider

    @around(LocalSpecProvider, "layer_norm", "self", "rms_norm")
    def layer_norm(original: Callable[..., Any], provider: Any, rms_norm: bool = False, **kwargs: Any) -> Any:
        return norm if rms_norm else original(provider, **kwargs)


def allow_mtp_without_te() -> None:
    """Skip a check in MTP's constructor, which calls `isinstance` with TE's classes or their mocks."""
    from megatron.core.transformer import multi_token_prediction

    replace(multi_token_prediction, "is_inference_column_parallel_linear", lambda module: False)


@functools.cache
def supply_delta_net_operators(fla: bool) -> None:
    """Give Gated DeltaNet fla's operators, or ours.

    Gated DeltaNet demands fla even on its `torch` back end, at paths that fla 0.6 no longer has.
    """
    from megatron.core.ssm.gated_delta_net import common, gdn

    from megatron_patches.kernels import delta_rule

    if fla and common.HAVE_FLA:
        return
    replace(common, "HAVE_FLA", True)
    replace(common, "l2norm", common.torch_l2norm)
    if fla:
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        replace(gdn, "chunk_gated_delta_rule", chunk_gated_delta_rule)
    replace(gdn, "causal_conv1d", causal_conv1d if fla else delta_rule.causal_conv1d)
