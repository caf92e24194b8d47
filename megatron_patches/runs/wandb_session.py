"""Open the wandb run before Megatron does, so that training goes on when wandb cannot be reached."""

import contextlib
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_patches.runs.folder import RunFolder

CONNECT_SECONDS = 15
FINISH_SECONDS = 40


def open_wandb(folder: RunFolder, megatron_config: dict[str, Any], say: Callable[[str], None]) -> Any:
    """Megatron's later `wandb.init` returns this run. Its id belongs to the folder, never to the name."""
    import wandb

    settings = folder.config["wandb"]

    def start(**mode: str) -> Any:
        return wandb.init(
            project=settings["project"],
            entity=settings["entity"],
            name=settings["name"] or folder.path.resolve().name,
            group=settings["group"] or folder.config["experiment"],
            id=folder.info["wandb_id"],
            resume="allow",
            dir=str(folder.path),
            config=megatron_config,
            settings=wandb.Settings(
                console="off", silent=True, init_timeout=CONNECT_SECONDS, finish_timeout=FINISH_SECONDS
            ),
            **mode,
        )

    reason = "WANDB_MODE says so"
    try:
        offline = os.environ.get("WANDB_MODE", "online") in ("offline", "dryrun", "disabled")
        if not offline and not wandb.login(prompt=False, verify=False):
            raise wandb.errors.AuthenticationError("no login")
        run = start()
    except wandb.errors.Error as error:
        # Not the error's own text, which can quote the key.
        no_login = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
        reason = "there is no valid login" if no_login else "its server cannot be reached"
        with contextlib.suppress(Exception):
            wandb.teardown()
        run = start(mode="offline")
    if run.offline:
        say(f"wandb is offline: {reason}. To upload: wandb sync {shlex.quote(str(Path(run.dir).parent))}")
    elif not run.disabled:
        say(f"wandb: {run.url}")
    return run
