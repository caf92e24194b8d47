"""`idbal check` on one rank: meet the others, run the stages, and clean up however they end."""

import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from megatron_patches.check import scratch
from megatron_patches.check.child import STOP_SIGNALS
from megatron_patches.check.ranks import Ranks
from megatron_patches.check.stages import Check, Refused
from megatron_patches.config import Config, build_config, load_config
from megatron_patches.errors import UserError
from megatron_patches.train.launch import default_environment


def check(source: str, overrides: Sequence[str], timeout: float, place: Path | None) -> int:
    """Run every check, and return the exit status. `place` is where to put the scratch folder."""
    began = time.monotonic()
    try:
        config: Config | UserError = load_config(source, overrides)
    except (UserError, OSError) as error:
        config = UserError(str(error))
    default_environment(config if isinstance(config, Config) else build_config({}))
    try:
        return _check_and_clean_up(Check(Ranks(timeout), place), config, began)
    except dist.DistError as error:
        raise UserError(f"The ranks cannot reach each other: {str(error).splitlines()[0]}") from error


def _check_and_clean_up(this: Check, config: Config | UserError, began: float) -> int:
    ranks = this.ranks
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        try:
            this.run(config)
            this.clean_up()
            status = this.conclude(time.monotonic() - began)
        except Refused as refusal:
            this.say(str(refusal), sys.stderr)
            status = 1
        ranks.leave()
        return status
    except BaseException as error:
        _ignore_signals()
        ranks.stop_others()
        this.clean_up()
        if this.folder:  # every rank, as each may be the last to have stopped writing
            scratch.remove(this.folder)
        if not isinstance(error, KeyboardInterrupt):
            raise
        this.say("Interrupted. The check is not finished.", sys.stderr)
        return 130


def _interrupt(number: int, frame: object) -> None:
    _ignore_signals()  # torchrun repeats a Ctrl-C, which must not cut the clean-up short
    raise KeyboardInterrupt


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
