"""`idbal wrap`: run another team's Megatron script, unmodified, with our callback in its `pretrain`."""

import os
import re
import runpy
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

from megatron_patches.config import Config, build_config
from megatron_patches.config.reader import apply_overrides
from megatron_patches.errors import UserError, unknown
from megatron_patches.processes import die_with_parent

SETTINGS = ("balancer", "run", "device", "experiment")
#: Settings of `idbal train` that a script decides for itself, and how.
_THE_SCRIPTS_OWN = {
    "megatron": "Put Megatron's flags after the script, as in --num-layers 12.",
    "wandb": "Put --wandb-project and --wandb-exp-name after the script; our metrics join that run.",
    "data": "Put --data-path after the script.",
    "architecture": "The script builds the model.",
    "kernels": "The script builds the model.",
    "extends": "Give each setting as key=value.",
}
_LAUNCHER_VARIABLES = ("WORLD_SIZE", "MASTER_ADDR", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_NO_PRETRAIN = "calling megatron.training.pretrain in this process, so nothing is balanced"


def wrap_script(arguments: list[str]) -> None:
    """Run the script. `arguments` are our settings, then the script, then its own arguments."""
    config, script, its_own = split_arguments(arguments)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    if not any(name in os.environ for name in _LAUNCHER_VARIABLES):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # one rank, on any free port
    # As under `python SCRIPT`, and before Megatron is imported: a checkout has its own beside the script.
    sys.argv[:] = [script, *its_own]
    sys.path.insert(0, str(Path(script).resolve().parent))
    watch = _install(config, script)
    try:
        runpy.run_path(script, run_name="__main__")
    except UserError:
        raise
    except Exception as error:  # the script's own failure keeps its traceback
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    if not watch.pretrain_ran:
        raise UserError(f"{script} ended without {_NO_PRETRAIN}.")


def split_arguments(arguments: list[str]) -> tuple[Config, str, list[str]]:
    overrides = list(
        takewhile(
            lambda argument: re.match(r"[\w.-]+=", argument) and not Path(argument).is_file(), arguments
        )
    )
    script, *its_own = arguments[len(overrides) :] or [""]
    if script == "--" and its_own:
        script, *its_own = its_own
    tree = apply_overrides({}, overrides)
    for key in tree:
        if key in _THE_SCRIPTS_OWN:
            raise UserError(f"'{key}' does not apply to `idbal wrap`. {_THE_SCRIPTS_OWN[key]}")
        if key not in SETTINGS:
            raise unknown("setting", key, SETTINGS)
    if not Path(script).is_file():
        problem = f"The script {script} does not exist" if script else "No script is given"
        raise UserError(f"{problem}. Usage: idbal wrap [KEY=VALUE]... SCRIPT.py [SCRIPT ARGUMENTS]...")
    fixed = {"architecture": "megatron", "kernels": "megatron"}
    return build_config({"experiment": Path(script).stem} | tree | fixed), script, its_own


def _install(config: Config, script: str) -> Any:
    """Adapt Megatron to this machine, and add the balancer and a watch that it is used."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from megatron_patches.compat import softmax_bias, upstream
    from megatron_patches.hardware import choose_hardware
    from megatron_patches.train.adapt import adapt_megatron

    hardware = choose_hardware(config.device)
    adapt_megatron(hardware)
    softmax_bias.allow_softmax_bias_in_config()  # the script may ask for the bias itself
    if not hardware.gpu and os.environ.get("RANK", "0") == "0":
        print("Running on the CPU; the script needs --distributed-backend gloo.", file=sys.stderr)

    from megatron.training.callbacks import Callback

    from megatron_patches.hooks import BalancerCallback

    def refuse_step(*_: Any) -> None:
        raise UserError(f"{script} trains without {_NO_PRETRAIN}.")

    class Watch(Callback):
        """Stops a script with a loop of its own at its first step, and not after its last."""

        pretrain_ran = False
        early_steps = register_optimizer_step_pre_hook(refuse_step)

        def on_setup_start(self, context: Any) -> None:
            self.pretrain_ran = True
            self.early_steps.remove()

    watch = Watch()
    upstream.add_callback_to_pretrain([watch, BalancerCallback(config)])
    return watch
