"""The progress line, and alarms on the console."""

import os
import time
from collections import deque
from typing import Any, TextIO

import numpy as np

from megatron_patches.loggers.recorder import Listener
from megatron_patches.metrics.alarms import Alarm
from megatron_patches.metrics.signals import Array
from megatron_patches.metrics.summary import describe_step

PLAIN_LINE_SECONDS = 10


class Messages(Listener):
    """Prints whole lines only, for scripts that print their own progress."""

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
        self.live = stream.isatty() and os.environ.get("TERM") != "dumb"
        self.line_is_open = False
        self.printed_at = -np.inf
        self.recent_seconds: deque[float] = deque(maxlen=20)

    def start(self, info: dict[str, Any], history: Array) -> None:
        self.is_mtp, self.topk = np.array(info["is_mtp"]), info["topk"]

    def say(self, message: str) -> None:
        super().say("\n" * self.line_is_open + message)
        self.line_is_open = False

    def step(self, records: Array, counts_RE: Array) -> None:
        record, now = records[0], time.monotonic()
        steps_left = max(0, self.last_step - int(record["step"]))
        self.recent_seconds.append(float(record["step_seconds"]))
        if not self.live and steps_left and now - self.printed_at < PLAIN_LINE_SECONDS:
            return
        self.printed_at = now
        seconds = float(np.median(self.recent_seconds))
        speed = record["assignments"].max() / self.topk / seconds
        line = describe_step(record, self.is_mtp, self.last_step)
        line += f"  {_amount(speed)} tokens/s  {_duration(steps_left * seconds)} left"
        if not self.live:
            self.say(line)
            return
        # A line that wraps cannot be rewritten. A terminal that was never sized reports 0.
        width = os.get_terminal_size(self.stream.fileno()).columns or len(line) + 1
        line = line if len(line) < width else line.replace("  ", " ")[: width - 1]
        print(f"\r{line}\x1b[K", end="", file=self.stream, flush=True)
        self.line_is_open = True


def _amount(count: float) -> str:
    return f"{count / 1e6:.2f}M" if count >= 1e6 else f"{count:,.0f}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (
        f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"
    )
