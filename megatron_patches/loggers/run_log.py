"""All that a trainer does to record a run: claim its folder, and pass it each step's tensors."""

import functools
import shlex
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_patches.balancing import Controller
from megatron_patches.checkpoint import find
from megatron_patches.config import Config
from megatron_patches.errors import UserError
from megatron_patches.loggers.async_host_copy import AsyncHostCopy
from megatron_patches.loggers.console import Messages
from megatron_patches.loggers.dashboards import TensorBoard, Wandb
from megatron_patches.loggers.failsafe import Failsafe
from megatron_patches.loggers.recorder import Listener, Recorder
from megatron_patches.metrics.alarms import Alarms
from megatron_patches.metrics.signals import Array, Monitor
from megatron_patches.metrics.spikes import Spikes
from megatron_patches.runs.folder import CHECKPOINTS, FlagIdentity, RunFolder


class RunLog:
    """A run's records, on one rank. Call `watch` with the controller, and `start` with the step."""

    wandb_listener: type[Wandb] = Wandb

    def __init__(
        self,
        config: Config,
        settings: dict[str, Any],
        layout: dict[str, Any],
        content: list[str] | None = None,
        console: Messages | None = None,
        flags: FlagIdentity | None = None,
    ) -> None:
        """Locks `config.run.dir`. `settings`, `layout`, `content` and `flags` are those of `RunFolder`."""
        self.config, self.console = config, console or Messages(sys.stderr)
        self.folder = RunFolder(
            config.to_tree(), settings, layout, content, config.balancer_defaults(), flags
        )
        self.wandb_failsafe = Failsafe("wandb", self.console.say)
        self.recorder: Recorder | None = None
        self._host_copy = AsyncHostCopy()

    def watch(self, controller: Controller, expert_ranks: int = 1) -> None:
        self._controller = controller
        memory = Monitor.fresh_memory(controller.state.bias.cpu().numpy())
        self._monitor = Monitor(controller.topk, expert_ranks, self.config.run.window, memory)

    def saved_state(self) -> dict[str, Tensor]:
        """What signals that span steps need from a checkpoint. Loading fills these in place."""
        self.flush()  # so that the metrics never end before the checkpoint does
        return {f"monitor.{key}": torch.from_numpy(value) for key, value in self._monitor.memory.items()}

    def start(self, step: int, tokens: int = 0, wandb_run: Any = None, tensorboard: Any = None) -> int:
        """Go on after `step`, and drop any later ones. Returns the last step that the folder holds.

        `tokens` is how many the model has seen, if the folder holds no step that tells.
        """
        listeners: list[Listener] = [self.console]
        if wandb_run is not None:
            listeners.append(self.wandb_failsafe.around(self.wandb_listener(wandb_run, self.folder.config)))
        if tensorboard is not None:
            listeners.append(TensorBoard(tensorboard))
        routers = self._controller.description
        alarms = Alarms(routers, self.config.balancer, self.config.run.window)
        spikes = Spikes(self._way_back)
        self.recorder = Recorder(self.folder, routers, step, self._monitor, alarms, listeners, spikes)
        history = self.recorder.tables["steps"].read()
        step, self._tokens = map(int, history[["step", "tokens"]][-1]) if len(history) else (step, tokens)
        return step

    def step(
        self, sums_RX: Tensor, values: dict[str, Any], uncounted_tokens: int = 0, **tensors: Any
    ) -> None:
        """Record the step that the controller has just ended, once its results have reached the host.

        `values` holds `step`, `skipped` and `step_seconds`. `tensors` are further signals, or None.
        `uncounted_tokens` were passed over since the last step.
        """
        state = self._controller.state
        tensors["gate_share"] = getattr(state, "gate_share", None)
        self._host_copy.send(
            functools.partial(self._record, values, uncounted_tokens),
            sums_RX=sums_RX,
            bias_RE=state.bias,
            **{name: torch.as_tensor(value) for name, value in tensors.items() if value is not None},
        )

    def validation(self, step: int, loss: float, counts_RE: Tensor) -> None:
        if self.recorder is not None:
            self._host_copy.wait()
            self.recorder.validation(step, loss, counts_RE.cpu().numpy())

    def poll(self) -> None:
        """Record the last step, if its results have arrived."""
        self._host_copy.poll()

    def flush(self) -> None:
        """Write out every step so far."""
        if self.recorder is not None:
            self._host_copy.wait()
            self.recorder.flush()

    def _way_back(self, step: int) -> str:
        """The command that trains on from the last checkpoint before `step`, without that step's batch."""
        steps = map(find.step_of, find.newest_first(self.folder.path / CHECKPOINTS))
        if not self.config.megatron or not (saved := next((saved for saved in steps if saved < step), None)):
            return ""
        skipped = [later for later in self.config.megatron.get("iterations_to_skip") or () if later > saved]
        run = str(self.folder.path)
        settings = [f"run.dir={self.folder.path.resolve()}-from-{saved}", f"megatron.load={run}"]
        settings += [
            f"megatron.ckpt_step={saved}",
            f"megatron.iterations_to_skip={_ranges([*skipped, step])}",
        ]
        return f"If it does not recover, go back: idbal train {shlex.join([run, *settings])}"

    def _record(
        self, values: dict[str, Any], uncounted: int, sums_RX: Array, bias_RE: Array, **arrived: Array
    ) -> None:
        assert self.recorder is not None
        if not np.isfinite(bias_RE).all():
            name, step = self.config.balancer.name, values["step"]
            raise UserError(f"Balancer '{name}' has made a bias that is not finite at step {step}.")
        self._tokens += uncounted + int(sums_RX[0, : bias_RE.shape[1]].sum()) // self._monitor.topk
        self.recorder.step(values | arrived | {"tokens": self._tokens}, sums_RX, bias_RE)


def _ranges(steps: list[int]) -> str:
    ordered = np.unique(steps)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
