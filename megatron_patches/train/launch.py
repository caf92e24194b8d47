"""`idbal train`: run one rank, and end it with a clear cause whatever goes wrong."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

from megatron_patches.config import Config
from megatron_patches.config.reader import canonical
from megatron_patches.errors import UserError
from megatron_patches.hardware import choose_hardware
from megatron_patches.processes import die_with_parent
from megatron_patches.train.adapt import adapt_megatron
from megatron_patches.train.error_messages import PeerDied, cause_of
from megatron_patches.train.output import Output
from megatron_patches.train.watchdog import Watchdog

#: How long a failed job waits for wandb to upload, while the other ranks wait for it.
LAST_UPLOAD_SECONDS = 15
_failing = threading.Lock()


def train(config: Config, callbacks: Callable[[], Sequence[Any]] = tuple) -> None:
    """Train in this process, once. `callbacks` makes further callbacks, once Megatron is imported."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()  # an orphaned rank would train on, and keep the folder locked
    _default_environment(config)
    hardware = choose_hardware(config.device, canonical(config.megatron.get("distributed_backend")))
    output, session, peers = Output(), None, None
    try:
        adapt_megatron(hardware)
        from megatron_patches.train.job import build_job
        from megatron_patches.train.session import Session

        job = build_job(config, hardware, lambda line: print(line, file=output.console))
        session = Session(job, output)
        if job.args.world_size > 1 and job.args.use_gloo_process_groups:
            timeout = timedelta(minutes=job.args.distributed_timeout_minutes)
            peers = Watchdog(timeout, lambda rank: _fail(PeerDied(rank), output, session))
        session.run(callbacks())
        if peers is not None:
            peers.leave()
    except BaseException as error:  # torch's CheckpointException is not an Exception
        _fail(error, output, session)


def _default_environment(config: Config) -> None:
    if "WORLD_SIZE" not in os.environ:
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
            raise UserError("srun started several tasks without torchrun. Use scripts/slurm/submit.sh.")
        # Port 0 lets the one rank take any free port.
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    sizes = (config.megatron.get(f"{kind}_parallel_size") for kind in ("tensor_model", "context"))
    if any(str(size or 1) != "1" for size in sizes):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists


def _fail(error: BaseException, output: Output, session: Any) -> NoReturn:
    """Print the cause and exit. Python's clean-up is skipped: it would wait for ranks that are gone."""
    _failing.acquire()  # the first thread to fail tells the cause
    try:
        cause = cause_of(error, output, session.step if session is not None else 0)
        with contextlib.suppress(OSError):
            traceback.print_exception(error, file=sys.stdout)
            if session is not None and session.progress.line_is_open:
                print(file=output.console)
        logged = output.path and not isinstance(error, KeyboardInterrupt | PeerDied)
        log = f"\nMegatron's log: {output.path}" if logged else ""
        rank = f" on rank {os.environ['RANK']}" if os.environ["WORLD_SIZE"] != "1" else ""
        print(f"Error{rank}: {cause}{log}", file=output.errors, flush=True)
        if session is not None and session.wandb_run is not None:
            upload = threading.Thread(target=session.wandb_run.finish, args=(1,), daemon=True)
            upload.start()
            upload.join(LAST_UPLOAD_SECONDS)
    except BaseException:
        traceback.print_exc(file=output.errors)  # with the first error as its context
    finally:
        os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)
