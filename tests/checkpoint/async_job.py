"""`async_job.py FAULT CONFIG OVERRIDE...`: one rank that saves asynchronously, and meets a fault."""

import multiprocessing
import os
import signal
import sys
import time


def worker():
    (process,) = (child for child in multiprocessing.active_children() if "Manager" not in child.name)
    return process.pid


def callbacks():
    from megatron.training import async_utils
    from megatron.training.callbacks import Callback

    class Fault(Callback):
        def on_train_step_start(self, context):
            step, fault = context.train_state.iteration + 1, sys.argv[1]
            if (fault, step) == ("terminate", 7):
                os.killpg(0, signal.SIGTERM)
            if (fault, step) == ("kill", 3):
                async_utils.maybe_finalize_async_save(blocking=True)
            if (fault, step) == ("kill_worker", 2):
                os.kill(worker(), signal.SIGKILL)
                time.sleep(600)

        def on_train_step_end(self, context):
            if (sys.argv[1], context.train_state.iteration + 1) == ("kill", 4):
                schedule = async_utils.schedule_async_save

                def schedule_and_die(request):
                    schedule(request)  # returns once the worker has the tensors, and begins to write
                    os.kill(os.getpid(), signal.SIGKILL)

                sys.modules["megatron.training.checkpointing"].schedule_async_save = schedule_and_die

    return [Fault()]


if __name__ == "__main__":
    from megatron_patches.config import load_config
    from megatron_patches.train.launch import train

    train(load_config(sys.argv[2], [*sys.argv[3:], "megatron.async_save=true"]), callbacks)
