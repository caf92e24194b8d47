"""The progress line, and alarms on the console."""

import shutil
import time
from collections import deque
from datetime import timedelta
from typing import Any, TextIO

import numpy as np

from megatron_patches.runs.alarms import Alarm
from megatron_patches.runs.metrics import Array
from megatron_patches.runs.recorder import Listener
from megatron_patches.runs.summary import router_groups

PLAIN_LINE_SECONDS = 10


class Messages(Listener):
    """Whole lines only; for scripts that print their own progress."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def say(self, message: str) -> None:
        print(message, file=self.stream, flush=True)

    def alarm(self, alarm: Alarm) -> None:
        self.say(f"ALARM {alarm.message}")


class Progress(Messages):
    """One line that rewrites itself on a terminal; elsewhere, a plain line every few seconds."""

    def __init__(self, stream: TextIO, last_step: int) -> None:
        super().__init__(stream)
        self.last_step = last_step
        self.live = stream.isatty()
        self.line_is_open = False
        self.printed_at = -np.inf
        self.recent_seconds: deque[float] = deque(maxlen=20)

    def start(self, info: dict[str, Any], history: Array) -> None:
        self.routers = next(iter(router_groups(np.array(info["is_mtp"])).values()))
        self.topk = info["topk"]

    def say(self, message: str) -> None:
        super().say("\n" * self.line_is_open + message)
        self.line_is_open = False

    def step(self, records: Array, counts_RE: Array) -> None:
        record, now = records[0], time.monotonic()
        step = int(record["step"])
        self.recent_seconds.append(float(record["step_seconds"]))
        if not self.live and step < self.last_step and now - self.printed_at < PLAIN_LINE_SECONDS:
            return
        self.printed_at = now
        seconds = float(np.median(self.recent_seconds))
        line = (
            f"step {step}/{self.last_step}  loss {record['lm_loss']:.4f}  "
            f"MaxVio {record['maxvio'][self.routers].mean():.2f} (floor {record['maxvio_floor']:.2f})  "
            f"{record['assignments'][0] / self.topk / seconds:,.0f} tokens/s  "
            f"{timedelta(seconds=round(max(0, self.last_step - step) * seconds))} left"
        )
        if self.live:
            print(
                f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K",
                end="",
                file=self.stream,
                flush=True,
            )
            self.line_is_open = True
        else:
            self.say(line)
