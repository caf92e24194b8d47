"""Tie the processes that write an asynchronous save to their rank. They come from nvidia-resiliency-ext."""

import atexit
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import connection, resource_tracker
from multiprocessing.managers import SyncManager
from typing import Any, TextIO

from megatron_patches.compat.patch import around, replace
from megatron_patches.processes import die_with_parent

_DIED = "The process that saves asynchronously has died"
_WAYS_OUT = "If this repeats, set megatron.async_ckpt_use_cpu_shm=true, or megatron.async_save=false."
#: Where that is said, if the process's stderr leads to a log.
errors: TextIO | None = None


@functools.cache
def tie_workers_to_their_rank() -> None:
    """Have the workers outlive SIGTERM, die with their rank, and end the rank if they die.

    torchrun sends SIGTERM to a rank's whole process group, which would end the worker just before the last
    save. After SIGKILL the worker would write on, and hold the GPU. And a rank waits for a dead one forever.
    """
    from megatron.core.dist_checkpointing.strategies import nvrx
    from megatron.training import async_utils, initialize

    @around(initialize, "init_persistent_async_worker", "rank")
    def tied(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not nvrx.has_nvrx_async_support():
            return  # the callback refuses the job
        from nvidia_resiliency_ext.checkpointing.async_ckpt import core, filesystem_async

        queue = functools.cache(_results_queue)
        mode = async_utils.get_run_config().checkpoint.async_write_results_mp_mode
        replace(filesystem_async, "get_write_results_queue", lambda mp_mode=None: queue(mode))
        others = multiprocessing.active_children()
        resource_tracker.ensure_running()  # starting it unblocks SIGTERM
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # children inherit this
        try:
            original(*args, **kwargs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        async_utils.schedule_async_save(core.AsyncRequest(die_with_parent, (), []))
        _watch([child for child in multiprocessing.active_children() if child not in others])


def _results_queue(mode: str) -> Any:
    manager = SyncManager(ctx=multiprocessing.get_context(mode))
    manager.start(die_with_parent)
    return manager.Queue()


def _watch(workers: list[Any]) -> None:
    ending = threading.Event()

    def watch() -> None:
        alive = {worker.sentinel: worker for worker in workers}
        while alive:
            for worker in map(alive.pop, connection.wait(alive)):
                worker.join()
                if worker.exitcode and not ending.is_set():
                    cause = f"{_DIED} (status {worker.exitcode}). {_WAYS_OUT}"
                    print(
                        f"Error on rank {os.environ.get('RANK', 0)}: {cause}",
                        file=errors or sys.stderr,
                        flush=True,
                    )
                    os._exit(1)

    @atexit.register
    def end() -> None:  # multiprocessing would send SIGTERM, and wait
        ending.set()
        for worker in workers:
            worker.kill()

    threading.Thread(target=watch, daemon=True).start()
