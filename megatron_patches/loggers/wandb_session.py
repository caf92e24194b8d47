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
    """Open the folder's wandb run, which Megatron's later `wandb.init` then returns."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or even an offline run reports to wandb
    os.environ.setdefault("WANDB_INIT_TIMEOUT", str(CONNECT_SECONDS))
    import wandb

    wanted = folder.config["wandb"]
    # For the whole process, because Megatron's `wandb.init` would otherwise ask for a login again.
    settings = {
        "console": "off",
        "silent": True,
        "reinit": "return_previous",
        "finish_timeout": FINISH_SECONDS,
    }
    settings["symlink"] = False  # that call would point `latest-run` at an empty folder

    def start() -> Any:
        return wandb.init(
            project=wanted["project"],
            entity=wanted["entity"],
            name=wanted["name"] or folder.path.resolve().name,
            group=wanted["group"] or folder.config["experiment"],
            id=folder.info["wandb_id"],
            resume="allow",
            dir=str(folder.path),
            config=megatron_config,
            settings=wandb.Settings(symlink=True),
        )

    reason = "its mode is set to offline"
    try:
        mode = wandb.setup(wandb.Settings(**settings)).settings.mode
        if mode not in ("offline", "dryrun", "disabled") and not wandb.login(prompt=False, verify=False):
            raise wandb.errors.AuthenticationError("no login")
        run = start()
    except Exception as error:  # not all of wandb's errors share a class
        # Not the error's own text, which can quote the key.
        no_login = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
        reason = "there is no valid login" if no_login else "its server does not answer, or refuses the run"
        with contextlib.suppress(Exception):
            wandb.teardown(exit_code=1)
        wandb.setup(wandb.Settings(**settings, mode="offline"))
        run = start()
    if run.offline:
        say(f"wandb is offline: {reason}. To upload: wandb sync {shlex.quote(str(Path(run.dir).parent))}")
    elif not run.disabled:
        say(f"wandb: {run.url}")
    return run
