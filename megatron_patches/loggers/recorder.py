"""Turn each step's counts into a record, write it to the run folder, and tell the listeners."""

from typing import Any

from megatron_patches.errors import UserError
from megatron_patches.metrics.alarms import Alarm, Alarms
from megatron_patches.metrics.signals import Array, Monitor, table_fields, violations
from megatron_patches.metrics.spikes import Spikes
from megatron_patches.runs.folder import RunFolder
from megatron_patches.runs.store import Table
from megatron_patches.tallies import TALLIES


class Listener:
    """Follows a run as it trains. Records are NumPy structured arrays, as in `Run.records`."""

    def start(self, info: dict[str, Any], history: Array) -> None:
        """Begin a job. `history` holds the steps before its first."""

    def step(self, records: Array, counts_RE: Array) -> None:
        """Log the one step in `records`."""

    def validation(self, record: Any) -> None: ...

    def alarm(self, alarm: Alarm) -> None: ...

    def flush(self) -> None:
        """Write out what is buffered, before a checkpoint and at the end."""


class Recorder:
    """Records steps. Opening one drops those after `start_step`, which will be trained again."""

    def __init__(
        self,
        folder: RunFolder,
        routers: dict[str, Any],
        start_step: int,
        monitor: Monitor,
        alarms: Alarms,
        listeners: list[Listener],
        spikes: Spikes | None = None,
    ) -> None:
        if folder.finished_step > start_step:
            raise UserError(
                f"{folder.path} holds a run that finished at step {folder.finished_step}, and this job would "
                f"overwrite it from step {start_step + 1}. Restore its checkpoint or choose another run.dir."
            )
        self.monitor, self.alarms, self.listeners = monitor, alarms, listeners
        self.loads_every = folder.config["run"]["loads_every"]
        fields = folder.info.get("tables") or table_fields(len(routers["layers"]), routers["experts"])
        self.tables = {name: Table(folder.path, name, layout) for name, layout in fields.items()}
        folder.mark_finished(None)
        for table in self.tables.values():
            table.rewind(start_step)
        folder.describe(**routers, tables=fields)
        self.validated_step = int(self.tables["validation"].read()["step"].max(initial=0))
        self.spikes = spikes or Spikes()
        self.spikes.start(self.tables["steps"].read())
        for listener in listeners:
            listener.start(folder.info, self.tables["steps"].read())

    def step(self, values: dict[str, Any], sums_RX: Array, bias_RE: Array) -> None:
        """Record a step. `sums_RX` holds each router's counts, then its `TALLIES`."""
        step, experts = values["step"], bias_RE.shape[1]
        counts_RE = sums_RX[:, :experts]
        tallies = dict(zip(TALLIES, sums_RX[:, experts:].T, strict=True))
        values = values | self.monitor.signals(step, counts_RE, bias_RE, tallies)
        if step % self.loads_every == 0:
            self.tables["loads"].append({"step": step, "counts": counts_RE, "bias": bias_RE})
        records = self.tables["steps"].append(values)
        alarms = self.alarms.check(records[0]) + self.spikes.check(records[0])
        for listener in self.listeners:
            listener.step(records, counts_RE)
            for alarm in alarms:
                listener.alarm(alarm)

    def validation(self, step: int, lm_loss: float, counts_RE: Array) -> None:
        if step > self.validated_step:  # Megatron can validate twice after the last step
            self.validated_step = step
            records = self.tables["validation"].append(
                {"step": step, "lm_loss": lm_loss} | violations(counts_RE)
            )
            for listener in self.listeners:
                listener.validation(records[0])

    def flush(self) -> None:
        for table in self.tables.values():
            table.sync()
        for listener in self.listeners:
            listener.flush()
