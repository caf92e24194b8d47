"""Run the first sequences of a step again, without gradients and without the heads, for the routers' scores.

The first sequences of a step are the same in every layout, and so is the result.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state, utils
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import get_run_config
from torch import Tensor, nn

from megatron_patches.compat.document_bounds import Documents
from megatron_patches.integrations.megatron_routers import MegatronRouterCounter
from megatron_patches.integrations.module_hooks import replaced

#: The probe is this share of a step's sequences: at most so many of them, but at least so many tokens.
SHARE, MOST_SEQUENCES, FEWEST_TOKENS = 1 / 16, 64, 512

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _RoutersDone(Exception):
    """Ends a forward pass at the model's last router, and so saves the heads."""


def probe_sequences(batch: int, seq_length: int) -> int:
    """How many of a step's sequences are run again."""
    return min(
        batch, max(min(math.ceil(SHARE * batch), MOST_SEQUENCES), math.ceil(FEWEST_TOKENS / seq_length))
    )


class ProbePass:
    """Records the model's calls in a step, and replays them through Megatron's pipeline schedule.

    `schedule` holds the arguments of Megatron's `train` that its schedules need.
    """

    def __init__(
        self, chunks: list[nn.Module], counters: dict[int, MegatronRouterCounter], schedule: dict[str, Any]
    ) -> None:
        self.chunks, self.counters, self.schedule = chunks, counters, schedule
        self._calls: dict[nn.Module, list[Call]] = {unwrap_model(chunk): [] for chunk in chunks}
        self._hooks = contextlib.ExitStack()

    def record(self, batch: int, micro_batch: int) -> None:
        """Keep the arguments of the coming micro-batches that hold the probe. `batch` is the global one."""
        self.forget()
        config, group = get_model_config(self.chunks[0]), parallel_state.get_data_parallel_group()
        sequences = probe_sequences(batch, _seq_length())
        stride = micro_batch * group.size()
        count = math.ceil(sequences / stride)
        if len(self.chunks) > 1:  # an interleaved schedule takes whole groups of micro-batches
            size = config.microbatch_group_size_per_vp_stage
            count = min(math.ceil(count / size) * size, batch // stride)
        starts = range(micro_batch * group.rank(), count * stride, stride)
        #: How many sequences of each micro-batch belong to the probe. A rank with none still runs.
        self._own = [max(0, min(micro_batch, sequences - start)) for start in starts]
        self._micro_batch = micro_batch
        # Stages must agree on the size of what they send, and do not see each other's arguments.
        self._rows = min(micro_batch, sequences) if config.pipeline_model_parallel_size == 1 else micro_batch
        for model in self._calls:
            hook = model.register_forward_pre_hook(self._note_call, with_kwargs=True, prepend=True)
            self._hooks.enter_context(hook)

    def forget(self) -> None:
        self._hooks.close()
        self._calls = {model: [] for model in self._calls}
        self._routes: dict[int, list[Any]] = {}

    @property
    def is_complete(self) -> bool:
        return all(len(calls) == len(self._own) for calls in self._calls.values())

    def scores(self) -> dict[int, Tensor]:
        """The scores [T, E] of this rank's real tokens of the probe, by the router's row.

        A second call sends each token to the experts of the first. A layer's overload, which the new bias is
        about to prevent, would otherwise change the input of the layers after it.
        """
        self._hooks.close()
        is_replay = bool(self._routes)
        found: dict[int, list[Tensor]] = {row: [] for row in self.counters}
        config = get_model_config(self.chunks[0])
        with contextlib.ExitStack() as stack:
            for row, counter in self.counters.items():
                routes = self._routes.setdefault(row, [])
                route = functools.partial(
                    self._route, counter, counter.router.forward, routes, is_replay, found[row]
                )
                stack.enter_context(replaced(counter.router, "forward", route))
            for chunk in self.chunks:
                stack.enter_context(_evaluating(chunk))
            stack.enter_context(replaced(config, "timers", None))
            # `_RoutersDone` would leave a profile's ranges open, and Megatron raises when it closes the next.
            stack.enter_context(replaced(utils, "_nvtx_enabled", False))
            # A pipeline leaves this context to the garbage collector, which may end it in a later step.
            stack.enter_context(replaced(config, "no_sync_func", None))
            stack.enter_context(torch.no_grad())
            iterators = [zip(calls, self._own, strict=True) for calls in self._calls.values()]
            get_forward_backward_func(schedule_pg_collection=self.schedule["pg_collection"])(
                forward_step_func=self._forward_step,
                data_iterator=iterators if len(iterators) > 1 else iterators[0],
                model=self.chunks,
                num_microbatches=len(self._own),
                seq_length=_seq_length(),
                micro_batch_size=self._rows,
                forward_only=True,
                **self.schedule,
            )
        return {
            row: torch.cat(parts) if len(parts) > 1 else parts[0] for row, parts in found.items() if parts
        }

    def _note_call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(self._calls[model]) < len(self._own):
            self._calls[model].append(_first_rows((args, kwargs), self._rows, self._micro_batch))

    def _forward_step(self, calls: Iterator[tuple[Call, int]], chunk: nn.Module) -> tuple[Tensor, None]:
        (args, kwargs), self._sequences = next(calls)
        model = unwrap_model(chunk)
        self._is_last_stage = model.post_process
        self._waiting = {counter for counter in self.counters.values() if counter.model is chunk}
        with contextlib.suppress(_RoutersDone):
            return model(*args, **kwargs), None
        return torch.zeros((), device=torch.cuda.current_device()), None

    def _route(
        self,
        counter: MegatronRouterCounter,
        forward: Any,
        routes: list[Any],
        is_replay: bool,
        found: list[Tensor],
        x_SBH: Tensor,
        padding_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Stands in for a router's `forward`."""
        self._waiting.discard(counter)
        if counter.contributes and self._sequences:
            own_SBH = x_SBH[:, : self._sequences]
            if padding_mask is not None:
                own_SBH = own_SBH[~padding_mask.reshape(x_SBH.shape[:2])[:, : self._sequences].bool()][
                    :, None
                ]
            if len(own_SBH):
                found.append(counter.scores(own_SBH.contiguous()))  # Transformer Engine takes no strides
        if self._is_last_stage and not self._waiting:
            raise _RoutersDone
        if is_replay:
            return routes.pop(0)
        routes.append(forward(x_SBH, padding_mask, *args, **kwargs))
        return routes[-1]


def _seq_length() -> int:
    return int(get_run_config().model.transformer.max_seq_length_per_sample)


@contextlib.contextmanager
def _evaluating(chunk: nn.Module) -> Iterator[None]:
    """Evaluation mode, which has no dropout. Each module then gets its own mode back."""
    modes = [(module, module.training) for module in chunk.modules()]
    chunk.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _first_rows(call: Call, rows: int, micro_batch: int) -> Call:
    """The arguments of a model for the first `rows` sequences. Megatron's packed rows cannot be cut."""
    args, kwargs = call
    values = [value for value in (*args, *kwargs.values()) if value is not None]
    if rows == micro_batch or not all(isinstance(value, Tensor | Documents | int) for value in values):
        return args, dict(kwargs)

    def cut(value: Any) -> Any:
        if isinstance(value, Documents):
            return value.first_rows(rows)
        return value[:rows] if isinstance(value, Tensor) and value.shape[:1] == (micro_batch,) else value

    return tuple(map(cut, args)), {name: cut(value) for name, value in kwargs.items()}
