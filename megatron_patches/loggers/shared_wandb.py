"""Log to a wandb run that a script logs to as well, without taking its steps from it."""

from typing import Any

from megatron_patches.loggers.dashboards import Wandb
from megatron_patches.metrics.signals import Array

#: The x axis of our curves.
STEP_KEY = "balancing/step"


class SharedWandb(Wandb):
    """Adds each step's scalars to the run's open row, and leaves it to the script to close that row.

    wandb drops a `log(step=n)` once its counter has passed n. So we close a row only if the script has
    not done so for a whole step, and only while the counter stays behind the number of steps.
    """

    columns = ()

    def start(self, info: dict[str, Any], history: Array) -> None:
        self._defined: set[str] = set()
        #: Our last step, and the row that holds it.
        self._step, self._row = 0, -1
        #: Whether the script itself has taken the counter past the number of steps.
        self._script_leads = False
        super().start(info, history)

    def log(self, scalars: dict[str, Any], step: int) -> None:
        if step != self._step:
            self._begin_row(step)
        for key in scalars.keys() - self._defined:
            self.run.define_metric(key, step_metric=STEP_KEY)
            self._defined.add(key)
        self.run.log(scalars | {STEP_KEY: step}, commit=False)

    def _begin_row(self, step: int) -> None:
        row = self.run.step
        if row != self._row:
            self._script_leads |= row >= step and (self._row >= 0 or not self.run.resumed)
        elif self._script_leads or row + 1 < step:
            self.run.log({}, commit=True)
            row += 1
        self._step, self._row = step, row

    def catch_up(self, missing: Array) -> None:
        if self.config["wandb"]["project"]:  # a script's own run may count its steps anew in each job
            super().catch_up(missing[missing["step"] > self.first_new_step])
