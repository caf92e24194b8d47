"""Run Megatron without Transformer Engine, Apex or fla, on a CPU or a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch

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


@functools.cache
def run_on_torch_adam() -> None:
    fuse_torch_adam()
    resume_distributed_optimizer_on_torch_adam()


def fuse_torch_adam() -> None:
    """Make torch's AdamW fused. Megatron's unfused fallback makes ten passes over every expert."""

    @around(torch.optim.AdamW, "__init__", "self", "params")
    def fused(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **{"fused": True} | kwargs)


def resume_distributed_optimizer_on_torch_adam() -> None:
    """Let Megatron's distributed optimizer resume over torch's Adam.

    It asserts when asked for its state before the first step, which loading does. And after loading,
    all parameters share one `step` tensor, which then silently advances once per parameter.
    """
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @around(DistributedOptimizer, "state_dict", "self")
    def with_state(original: Callable[..., Any], wrapper: Any) -> Any:
        adam = wrapper.optimizer
        if isinstance(adam, torch.optim.Adam) and not adam.state:
            for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
                moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": parameter.new_zeros(()), **moments}
        return original(wrapper)

    @around(DistributedOptimizer, "load_state_dict", "self", "state_dict")
    def with_own_steps(original: Callable[..., Any], wrapper: Any, state_dict: Any) -> None:
        original(wrapper, state_dict)
        for state in wrapper.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"].clone()
