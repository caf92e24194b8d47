"""Megatron's override of a saved learning-rate schedule."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_patches.compat.patch import around

#: What a parameter group takes from this job. muP scales `eps` in the groups whose rate it scales.
_RATES = ("max_lr", "min_lr", "eps")


@functools.cache
def keep_parameter_group_settings() -> None:
    """Let `override_opt_param_scheduler` replace the saved schedule, and nothing else.

    After loading, Megatron also sets every parameter group's `max_lr` and `min_lr` to the global ones, which
    undoes `decoupled_lr` and muP, and moves the schedule past skipped steps. It reads the flag again for
    that, so the flag is turned off once the scheduler has it. Each group gets this job's rates instead.
    """
    from megatron.training import get_run_config, training

    @around(training, "get_optimizer_param_scheduler", "optimizer")
    def build(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler = original(optimizer, *args, **kwargs)
        if get_run_config().scheduler.override_opt_param_scheduler:
            _load_with_own_rates(optimizer)
        get_run_config().scheduler.override_opt_param_scheduler = False
        return scheduler


def _load_with_own_rates(optimizer: Any) -> None:
    """Let an optimizer load a state that was saved with other learning rates.

    Megatron finds a saved group by its settings, the rates among them, and fails if there is none.
    """
    for part in getattr(optimizer, "chained_optimizers", ()):
        _load_with_own_rates(part)
    if hasattr(optimizer, "chained_optimizers"):
        return

    @around(optimizer, "load_state_dict", "state_dict")
    def load(original: Callable[[Any], None], state: dict[str, Any]) -> None:
        inner = state.get("optimizer", state)
        if "param_groups" in inner:
            inner["param_groups"] = _with_rates_of(optimizer.param_groups, inner["param_groups"])
        original(state)


def _with_rates_of(groups: list[dict[str, Any]], saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
    from megatron.core.optimizer.optimizer import get_param_group_identifier_tuple as identifier

    if len(groups) != len(saved) or {*map(identifier, groups)} <= {*map(identifier, saved)}:
        return saved
    renewed = []
    for group, in_its_place in zip(groups, saved, strict=True):
        rates = {key: group[key] for key in _RATES if key in group}
        # Saved groups that differ only in their rates hold nothing else of their own.
        match = next((old for old in saved if identifier(old | rates) == identifier(group)), in_its_place)
        renewed.append(match | rates | {key: in_its_place[key] for key in in_its_place.keys() & {"params"}})
    return renewed
