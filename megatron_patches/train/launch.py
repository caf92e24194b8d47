"""`idbal train`: run one rank, and end it with a clear cause whatever goes wrong."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from megatron_patches.config import Config
from megatron_patches.config.reader import canonical
from megatron_patches.config.values import convert
from megatron_patches.errors import UserError
from megatron_patches.hardware import choose_hardware
from megatron_patches.processes import die_with_parent
from megatron_patches.train import compile_cache
from megatron_patches.train.adapt import adapt_megatron
from megatron_patches.train.error_messages import RESUME, cause_of, is_timeout, kind_of
from megatron_patches.train.failure_notes import leave_note, node_name
from megatron_patches.train.output import Output
from megatron_patches.train.watchdog.link import Ending
from megatron_patches.train.watchdog.rank_side import Watchdog

#: How long a failed job waits for wandb to upload, while the other ranks wait for it.
LAST_UPLOAD_SECONDS = 15
_REFUSALS = (UserError, KeyboardInterrupt, SystemExit)


def train(config: Config, callbacks: Callable[[], Sequence[Any]] = tuple) -> None:
    """Train in this process, once. `callbacks` makes further callbacks, once Megatron is imported."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()  # an orphaned rank would train on, and keep the folder locked
    default_environment(config)
    caches = compile_cache.unset_variables()
    is_fake = convert(config.megatron.get("fake_process_group"), bool | None, "megatron.fake_process_group")
    rank = _Rank()
    try:
        ranks = 1 if is_fake else int(os.environ["WORLD_SIZE"])
        rank.watchdog = watchdog = Watchdog(ranks, rank.output.start_up_log.fileno(), rank.fail)
        hardware = choose_hardware(config.device, canonical(config.megatron.get("distributed_backend")))
        adapt_megatron(hardware)
        from megatron.training.callbacks import Callback

        from megatron_patches.train.job import build_job
        from megatron_patches.train.session import Session

        class PlaceCaches(Callback):
            def on_setup_start(self, context: Any) -> None:
                compile_cache.place_caches(caches, Path(job.config.run.dir))

        job = build_job(config, hardware, lambda line: print(line, file=rank.output.console))
        rank.session = Session(job, rank.output)
        rank.session.run([PlaceCaches(), watchdog.callback(job.args), *callbacks()])
        watchdog.leave()
    except BaseException as error:  # torch's CheckpointException is not an Exception
        rank.fail(error)


def default_environment(config: Config) -> None:
    if "WORLD_SIZE" not in os.environ:
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
            raise UserError("srun started several tasks without torchrun. Use scripts/slurm/submit.sh.")
        # Port 0 lets the one rank take any free port.
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    sizes = (config.megatron.get(f"{kind}_parallel_size") for kind in ("tensor_model", "context"))
    if any(str(size or 1) != "1" for size in sizes):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists


class _Rank:
    """The parts of this process that a failure concerns, as far as they exist yet."""

    def __init__(self) -> None:
        self.output, self.number = Output(), int(os.environ.get("RANK", "0"))
        self.session: Any = None
        self.watchdog: Watchdog | None = None
        self._failing = threading.Lock()

    def fail(self, error: BaseException | Ending) -> NoReturn:
        """Print the cause and exit. Python's clean-up is skipped: it would wait for ranks that are gone."""
        self._failing.acquire()  # the first thread to fail tells the cause
        try:
            if isinstance(error, Ending):
                self._follow(error)
            elif news := self._news_behind(error):
                self._follow(news, error)
            else:
                self._lead(error)
            if self.session is not None and self.session.wandb_run is not None:
                upload = threading.Thread(target=self.session.wandb_run.finish, args=(1,), daemon=True)
                upload.start()
                upload.join(LAST_UPLOAD_SECONDS)
        except BaseException:
            traceback.print_exc(file=self.output.errors)  # with the first error as its context
        finally:
            os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)

    def _news_behind(self, error: BaseException) -> Ending | None:
        """A rank that loses a peer can fail in any way, and sooner than it hears of the loss."""
        is_network = kind_of(error) == "network"
        if self.watchdog is None or (isinstance(error, _REFUSALS) and not is_network):
            return None
        return self.watchdog.ask(5 if is_network else 1, is_timeout(error))

    def _lead(self, error: BaseException) -> None:
        """Report an error of this rank's own."""
        cause, kind = cause_of(error, self.output, self.session.step if self.session else 0), kind_of(error)
        leave_note(kind, self.number, node_name(), f"rank {self.number} on {node_name()}: {cause}")
        is_refusal = kind == "permanent" and isinstance(error, _REFUSALS)
        summary = (
            cause.strip().splitlines()[-1 if cause.startswith("Traceback") else 0][:500] if cause else ""
        )
        ending = Ending(f"rank {self.number} has stopped: {summary}", is_refusal)
        logged = self.output.path and not isinstance(error, KeyboardInterrupt)
        self._report(ending, cause + (f"\nMegatron's log: {self.output.path}" if logged else ""), error)

    def _follow(self, ending: Ending, error: BaseException | None = None) -> None:
        """Report what another rank has caused. This leaves no note, so the true cause stands alone."""
        self._report(ending, ending.cause + (f" {RESUME}" if ending.stalled else ""), error)

    def _report(self, ending: Ending, message: str, error: BaseException | None) -> None:
        if self.watchdog is not None:
            self.watchdog.announce(ending)
        start_up = self.output.take_start_up_log()
        with contextlib.suppress(OSError):
            if error is not None and self.output.path is not None:
                traceback.print_exception(error, file=sys.stdout)
            if self.session is not None and self.session.progress.line_is_open:
                print(file=self.output.console)
        where = f" on rank {self.number}" if os.environ["WORLD_SIZE"] != "1" else ""
        self.output.errors.write(f"{'' if ending.is_refusal else start_up}Error{where}: {message}\n")
        self.output.errors.flush()
