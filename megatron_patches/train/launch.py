"""`idbal train`: run one rank, and end it with a clear cause whatever goes wrong."""

import contextlib
import errno
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from megatron_patches.config import Config
from megatron_patches.config.reader import canonical
from megatron_patches.errors import UserError
from megatron_patches.processes import die_with_parent
from megatron_patches.train.hardware import adapt_megatron, choose_hardware
from megatron_patches.train.output import Output


def train(config: Config, callbacks: Callable[[], Sequence[Any]] = tuple) -> None:
    """Train in this process, once. `callbacks` makes further callbacks, once Megatron is imported."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()  # an orphaned rank would train on, and keep the folder locked
    _default_environment(config)
    hardware = choose_hardware(config.device, canonical(config.megatron.get("distributed_backend")))
    output, session = Output(), None
    try:
        adapt_megatron(hardware)
        from megatron_patches.train.job import build_job
        from megatron_patches.train.session import Session

        session = Session(build_job(config, hardware, lambda line: print(line, file=output.console)), output)
        session.run(callbacks())
    except (Exception, KeyboardInterrupt, SystemExit) as error:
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
    """Leaves without Python's clean-up, in which process groups wait for ranks that are gone."""
    cause = _cause(error, output)
    with contextlib.suppress(OSError):
        traceback.print_exception(error, file=sys.stdout)
    if session is not None and session.progress.line_is_open:
        print(file=output.console)
    log = (
        f"\nMegatron's log: {output.path}" if output.path and not isinstance(error, KeyboardInterrupt) else ""
    )
    rank = f" on rank {os.environ['RANK']}" if os.environ["WORLD_SIZE"] != "1" and output.path else ""
    print(f"Error{rank}: {cause}{log}", file=output.errors, flush=True)
    if session is not None and session.wandb_run is not None:
        with contextlib.suppress(Exception):
            session.wandb_run.finish(exit_code=1)
    os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _cause(error: BaseException, output: Output) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted. The same command resumes from the last checkpoint."
    if isinstance(error, SystemExit):
        return output.last_lines(3)
    if isinstance(error, UserError):
        return str(error)
    details = "".join(traceback.format_exception(error))
    if os.strerror(errno.ENOSPC) in details:
        return "no space is left on the device. Free some; the same command then resumes the run."
    if isinstance(error, OSError) or output.path is not None:
        return "".join(traceback.format_exception_only(error)).strip()
    return details
