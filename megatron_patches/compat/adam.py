"""Megatron's two Adams: torch's, and the fused one of Transformer Engine or Apex."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from megatron_patches.compat.patch import around


@functools.cache
def adapt_adam() -> None:
    """Apply the patches for the Adam that Megatron has found."""
    from megatron.core.optimizer import USING_PYTORCH_OPTIMIZER, Adam

    if USING_PYTORCH_OPTIMIZER:
        fuse_torch_adam()
        give_torch_adam_a_first_state()
        count_steps_of_empty_torch_adam()
    load_the_state_of_either_adam(torch.optim.Adam if USING_PYTORCH_OPTIMIZER else Adam)


def fuse_torch_adam() -> None:
    """Make torch's AdamW fused. Megatron's unfused fallback makes ten passes over every expert."""

    @around(torch.optim.AdamW, "__init__", "self", "params")
    def fused(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **{"fused": True} | kwargs)


def give_torch_adam_a_first_state() -> None:
    """Fill torch's Adam with zeros when the distributed optimizer is asked for its state before a step.

    Loading asks for it, and Megatron would assert.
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


def count_steps_of_empty_torch_adam() -> None:
    """Let a pipeline stage of dense layers save. Its experts' optimizer has no weight, and so no step.

    Megatron asserts that it has one, and every stage loads what the first has saved.
    """
    from megatron.core.optimizer import ChainedOptimizer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    @around(ChainedOptimizer, "sharded_state_dict", "self", "model_sharded_state_dict")
    def with_steps(original: Callable[..., Any], chain: Any, *args: Any, **kwargs: Any) -> Any:
        inner = (
            each.optimizer for each in chain.chained_optimizers if isinstance(each, DistributedOptimizer)
        )
        adams = [adam for adam in inner if isinstance(adam, torch.optim.Adam)]
        empty = [adam for adam in adams if not any(group["params"] for group in adam.param_groups)]
        steps = (state["step"] for adam in adams if adam not in empty for state in adam.state.values())
        step = next(steps, torch.zeros((), device="cpu"))
        for adam in empty:
            adam.state["no weight"] = {"step": step.clone()}  # type: ignore[index]
        return original(chain, *args, **kwargs)


def load_the_state_of_either_adam(kind: type) -> None:
    """Let this Adam load what the other has saved.

    The moments are the same, but each has group settings of its own. torch's counts steps in a tensor for
    each parameter, and the fused one in an integer for each group that is not empty.

    Each parameter gets its own tensor: Megatron gives them all one, which then advances once per parameter.
    """

    @around(kind, "load_state_dict", "self", "state_dict")
    def load(original: Callable[..., Any], adam: Any, state_dict: dict[str, Any]) -> None:
        if getattr(adam, "capturable", False):  # a CUDA graph's fused Adam counts on the device
            return original(adam, state_dict)
        groups = [adam.defaults | group for group in state_dict["param_groups"]]
        states = {index: dict(state) for index, state in state_dict["state"].items()}
        steps = [int(part.pop("step")) for part in (*groups, *states.values()) if "step" in part]
        if steps and isinstance(adam, torch.optim.Adam):
            for state in states.values():
                state["step"] = torch.tensor(float(max(steps)), device="cpu")
        elif steps:
            for group in groups:
                group["step"] = max(steps)
        return original(adam, state_dict | {"state": states, "param_groups": groups})
