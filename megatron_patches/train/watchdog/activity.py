"""Tell what this rank is doing, from Megatron's events and from the stacks of its threads."""

import json
import logging
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from megatron_patches.train.watchdog.link import Clock, Report

#: Functions that take as long as they take, and can run between any two steps. Megatron has no event for
#: the start of a save, and a kernel is compiled whenever it is first needed.
SLOW_CALLS = {
    ("megatron/training/training.py", "save_checkpoint_and_time"): "saving",
    ("megatron/training/async_utils.py", "maybe_finalize_async_save"): "saving",
    ("megatron/training/training.py", "evaluate_and_print_results"): "validating",
    ("megatron_patches/compat/skipping.py", "skip"): "skipping steps",
    ("torch/_dynamo/convert_frame.py", "_compile"): "compiling",
    ("torch/_inductor/compile_fx.py", "compile_fx_inner"): "compiling",
    ("triton/compiler/compiler.py", "compile"): "compiling",
    ("triton/runtime/autotuner.py", "_bench"): "compiling",
}
#: A job's first steps compile, and set up NCCL's connections.
WARM_UP_STEPS = 2
#: A step may take this many times as long as the one before.
SLOWDOWN = 10

_FILES = {function: (file, doing) for (file, function), doing in SLOW_CALLS.items()}
_COLLECTIVES = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_LIBRARIES = (str(Path(torch.__file__).parent) + "/", "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Activity:
    """The training thread calls `on_event`, and another one `report`. `patience` is in seconds."""

    def __init__(self, patience: float) -> None:
        self._patience, self._clock = patience, Clock()
        self._events = self._steps = 0
        self._doing = Report().doing
        self._allowed: float | None = None
        self._step_began = 0.0
        #: The collective timeouts in seconds: at first, and from the second step on.
        self.timeouts = (Report().timeout, Report().timeout)
        self._position: object = None
        self._queues: dict[str, Any] = {}
        self._still_since, self._has_failed = 0.0, False

    def on_event(self, name: str, context: Any) -> None:
        self._events += 1
        if name == "on_train_step_start":
            self._doing, self._step_began = (
                f"training step {context.train_state.iteration + 1}",
                time.monotonic(),
            )
        elif name == "on_train_step_end":
            self._steps += 1
            if self._steps >= WARM_UP_STEPS:
                self._allowed = max(self._patience, SLOWDOWN * (time.monotonic() - self._step_began))
        elif name == "on_train_end":
            self._doing, self._allowed = "ending", None

    def report(self) -> Report:
        try:
            return self._look()
        except Exception:  # a fault here must not end the training, nor look like a stall
            if not self._has_failed:
                logging.getLogger(__name__).exception("The watchdog cannot tell what this rank is doing.")
            self._has_failed = True
            return Report(self._events, self._doing, timeout=self.timeouts[self._steps > 0])

    def _look(self) -> Report:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        stack = list(traceback.walk_stack(frames[threading.main_thread().ident or 0]))
        slow = next(filter(None, map(_slow_call, frames.values())), None)

        now, position = self._clock.now(), (self._events, [(frame.f_code, line) for frame, line in stack])
        queues = nccl_queues() if position == self._position else {}  # never while steps go by
        is_waiting = _is_in_collective(stack[0][0], frames.values()) or has_unfinished_work(queues)
        if position != self._position or (self._queues and queues != self._queues):
            self._still_since = now
        self._position, self._queues = position, queues
        waited = max(now - self._still_since, 1e-3) if is_waiting else 0

        timeout = self.timeouts[self._steps > 0]
        allowed = None if slow else self._allowed
        return Report(self._events, slow or self._doing, allowed, timeout, _place(stack), waited)


def nccl_queues() -> dict[str, Any]:
    """Each NCCL group's last queued and last finished operation. It reads counters, and calls no CUDA."""
    if not torch.distributed.is_nccl_available():
        return {}
    c10d: Any = torch._C._distributed_c10d
    return json.loads(c10d._dump_nccl_trace_json(False)).get("pg_status", {})


def has_unfinished_work(queues: dict[str, Any]) -> bool:
    """NCCL's calls return at once, so a rank that waits for another may be at any line that reads the GPU."""
    return any(
        queue["last_enqueued_collective"] != queue["last_completed_collective"] for queue in queues.values()
    )


def _is_in_collective(main: FrameType, innermost: Iterable[FrameType]) -> bool:
    """Whether any thread is in a collective, or the main one in Megatron's wait for one."""
    is_ours = any(folder in main.f_code.co_filename for folder in ("/megatron/", "/megatron_patches/"))
    waits = is_ours and "wait" in main.f_code.co_names
    return waits or any(frame.f_code.co_filename.endswith(_COLLECTIVES) for frame in innermost)


def _slow_call(innermost: FrameType) -> str | None:
    for frame, _ in traceback.walk_stack(innermost):
        file, doing = _FILES.get(frame.f_code.co_name, ("", None))
        if doing and frame.f_code.co_filename.endswith(file):
            return doing
    return None


def _place(stack: list[tuple[FrameType, int]]) -> str:
    """The innermost line outside torch and the standard library."""
    for frame, line in stack:
        file = frame.f_code.co_filename
        if not (
            file.startswith(_LIBRARIES) or (file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file)
        ):
            return f"{Path(file).name}:{line} in {frame.f_code.co_name}"
    return "an unknown line"
