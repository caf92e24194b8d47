"""Watch the loss and the gradient norm for spikes. docs/spikes.md gives the reason for each threshold."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_patches.metrics.alarms import Alarm
from megatron_patches.metrics.signals import Array

#: A signal's level is its median over this many steps.
LEVEL_STEPS = 7
#: The lowest level and the noise are those of this many steps.
HISTORY = 256
#: A spike rises by at least this many standard deviations of the noise.
DEVIATIONS = 8
#: Steps without a spike after which the next one is reported.
QUIET_STEPS = 50
#: The median of |a - b| for two draws of a unit normal distribution.
_MEDIAN_DIFFERENCE = 0.954


@dataclass
class _Signal:
    """Judges a positive signal by its logarithm, so that no threshold depends on its scale."""

    name: str
    #: The smallest rises that count, as factors: above the last level, and above the lowest.
    sudden: float
    slow: float
    logs: deque[float] = field(default_factory=lambda: deque(maxlen=LEVEL_STEPS))
    levels: deque[float] = field(default_factory=lambda: deque(maxlen=HISTORY))
    changes: deque[float] = field(default_factory=lambda: deque(maxlen=HISTORY))
    quiet_from: int = 0

    def level_if_spike(self, value: float) -> float | None:
        """Take the next value. If it is a spike, return the level that it rose from."""
        if not 0 < value < math.inf:  # not recorded, or the step has stopped the run or was not applied
            return None
        log = math.log(value)
        level = self._exceeded_level(log)
        if self.logs:
            self.changes.append(abs(log - self.logs[-1]))
        self.logs.append(log)
        if len(self.logs) == LEVEL_STEPS:
            self.levels.append(statistics.median(self.logs))
        return level

    def _exceeded_level(self, log: float) -> float | None:
        if not self.levels:
            return None
        for level, factor in ((self.levels[-1], self.sudden), (min(self.levels), self.slow)):
            rise = log - level
            # The noise comes from the changes between steps, which a trend hardly affects.
            if rise > math.log(factor) and rise > DEVIATIONS * np.median(self.changes) / _MEDIAN_DIFFERENCE:
                return math.exp(level)
        return None


class Spikes:
    """Raises an alarm when a spike begins. `advice(step)` says how to go back to before that step."""

    def __init__(self, advice: Callable[[int], str] = lambda step: "") -> None:
        self.advice = advice
        self.signals = {"lm_loss": _Signal("loss", 1.05, 1.1), "grad_norm": _Signal("gradient norm", 4, 10)}

    def start(self, history: Array) -> None:
        """Take up the steps of earlier jobs, so that a resumed run raises the unbroken run's alarms."""
        for record in history[-(HISTORY + LEVEL_STEPS + QUIET_STEPS) :]:
            list(self._beginning(record))

    def check(self, record: Any) -> list[Alarm]:
        step, alarms = int(record["step"]), []
        for name, value, level in self._beginning(record):
            finding = f"{name} spike at step {step}: {value:.4g}, from about {level:.4g}."
            alarms.append(Alarm(f"{name} spike", step, f"{finding} {self.advice(step)}".strip()))
        return alarms

    def _beginning(self, record: Any) -> Iterator[tuple[str, float, float]]:
        for key, signal in self.signals.items() if not record["skipped"] else ():
            value = float(record[key])
            if (level := signal.level_if_spike(value)) is not None:
                if record["step"] >= signal.quiet_from:
                    yield signal.name, value, level
                signal.quiet_from = int(record["step"]) + QUIET_STEPS + 1
