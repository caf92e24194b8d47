"""Serve `LookAhead`: score a probe before and after the optimizer's step, and measure the drift."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.training import get_args, get_run_config, training
from megatron.training.callbacks import CallbackContext
from torch import Tensor

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.drift import Drift, measure_drift
from megatron_patches.balancers.statistics import LookAhead
from megatron_patches.balancing.fixed_point import to_floats, to_integers
from megatron_patches.balancing.router_stats import Collector
from megatron_patches.errors import UserError
from megatron_patches.hooks.probe_pass import ProbePass
from megatron_patches.integrations.megatron_routers import MegatronRouterCounter


class DriftCollector(Collector):
    """Looks ahead in the steps in which the rule asks for it."""

    def __init__(
        self,
        context: CallbackContext,
        counters: dict[int, MegatronRouterCounter],
        topk: int,
        schedule: dict[str, Any],
    ) -> None:
        """`counters` are those of this rank's biased routers, by their row. `schedule` is `ProbePass`'s."""
        self.chunks, self.optimizer, self.topk = context.model, context.optimizer, topk
        self.probe = ProbePass(context.model, counters, schedule)
        self._is_due = False
        #: How long this step's look has taken, on the host's clock.
        self.seconds = 0.0
        self._before: dict[int, Tensor] | None = None
        if self.optimizer is not None:  # Megatron has no event between the backward pass and the optimizer
            self.optimizer.step = functools.partial(self._step_optimizer, self.optimizer.step)

    def begin_step(self, rule: Balancer, state: Any, calibrating: bool) -> None:
        request = rule.statistics()
        assert isinstance(request, LookAhead)
        self._name, self._before, self.seconds = rule.name, None, 0.0
        self._is_due = bool(request.is_due(state))  # the one wait for the device, just after Megatron's own
        self.probe.forget()
        if self._is_due and calibrating:
            plan = get_run_config().validation
            self.probe.record(plan.eval_global_batch_size, plan.eval_micro_batch_size)
        elif self._is_due:
            self.probe.record(get_current_global_batch_size(), get_run_config().train.micro_batch_size)

    def read(self, table: Tensor, bias_RE: Tensor) -> Drift | None:
        if not self._is_due:
            return None
        began = time.perf_counter()
        if self._before is not None and training.should_disable_forward_pre_hook(get_args(), self.optimizer):
            training.force_param_sync(self.chunks, self.optimizer)
        after = self._scores()
        before = after if self._before is None else self._before  # no optimizer has run
        self._is_due, self._before = False, None
        self.probe.forget()
        before_rows, after_rows = (
            [scores.get(row, bias_RE[:0]) for row in range(len(bias_RE))] for scores in (before, after)
        )
        drift = measure_drift(before_rows, after_rows, bias_RE, self.topk, _total)
        self.seconds += time.perf_counter() - began
        return drift

    def _step_optimizer(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_due:
            began = time.perf_counter()
            # These hooks would gather the old parameters now, and take that for the next step's gather.
            gathering = [
                chunk for chunk in self.chunks if getattr(chunk, "remove_forward_pre_hook_handles", ())
            ]
            training.disable_forward_pre_hook(gathering, param_sync=False)
            self._before = self._scores()
            training.enable_forward_pre_hook(gathering)
            self.seconds += time.perf_counter() - began
        return step(*args, **kwargs)

    def _scores(self) -> dict[int, Tensor]:
        if not self.probe.is_complete:
            raise UserError(
                f"Balancer '{self._name}' did not see the micro-batches. The forward step must call the "
                "model as model(...), not its forward method or its parts."
            )
        return self.probe.scores()


def _total(sums: Tensor) -> Tensor:
    """Sum over all ranks, as integers, so that each gets the same bits."""
    integers = to_integers(sums)
    dist.all_reduce(integers)
    return to_floats(integers)
