"""The run folder of a script that has its own loop and its own checkpoints."""

import hashlib
import sys
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch

from megatron_patches.balancing import Controller
from megatron_patches.config import Config
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN, write_atomically
from megatron_patches.loggers.run_log import RunLog
from megatron_patches.loggers.shared_wandb import SharedWandb
from megatron_patches.loggers.wandb_session import open_wandb
from megatron_patches.runs.store import Table

STATES = "states"
#: The folder keeps a copy of this many saved states, the newest.
KEPT_STATES = 50
TWO_WANDB_RUNS = "wandb= would open a second run beside the script's. Leave it out: the curves join that run."


def open_wandb_run() -> Any:
    """The wandb run that this process has open, or None. This never imports wandb."""
    return getattr(sys.modules.get("wandb"), "run", None)


class ScriptLog(RunLog):
    """A log that cannot see the checkpoints, so it keeps a copy of each state that goes into one.

    A copy also holds what signals that span steps remember, which only this rank knows.
    """

    wandb_listener = SharedWandb

    def __init__(
        self, config: Config, model: str, controller: Controller, ranks: int, shares_wandb: bool
    ) -> None:
        config, routers = replace(config, experiment=model), controller.description
        settings = config.balancer_settings() | {"architecture": model}
        settings |= {f"routers.{name}": routers[name] for name in ("layers", "is_mtp", "experts", "topk")}
        try:
            super().__init__(config, settings, {"ranks": ranks})
        except UserError as error:  # its advice is for `idbal train`
            cause, advice, _ = str(error).partition("Choose another run.dir.")
            raise UserError((cause + advice).replace("run.dir", "run_dir")) from None
        self._controller, self._shares_wandb = controller, shares_wandb
        self._states = self.folder.path / STATES
        self._own_wandb: Any = None

    def keep_state(self, state: str, fingerprint: str) -> None:
        """`fingerprint` is what `find_state` can know of a checkpoint that has lost its state."""
        encoded = torch.frombuffer(bytearray(state, "ascii"), dtype=torch.uint8)
        self._states.mkdir(exist_ok=True)
        write_atomically(
            self._states / f"{fingerprint}-{_digest(state)}.safetensors",
            safetensors.torch.save(self.saved_state() | {"state": encoded}),
        )
        for file in self._copies("*")[:-KEPT_STATES]:
            file.unlink()

    def find_state(self, fingerprint: str) -> str | None:
        copies = self._copies(f"{fingerprint}-*")
        return safetensors.torch.load_file(copies[-1])["state"].numpy().tobytes().decode() if copies else None

    def resume(self, expert_ranks: int, run_id: str, step: int, tokens: int, state: str) -> None:
        """Go on after `step` of the run `run_id`, unless that harms the folder. `state` was loaded."""
        self._refuse_overwriting(run_id, bool(state))
        self.watch(self._controller, expert_ranks)
        for file in self._copies(f"*-{_digest(state)}")[-1:]:
            saved = safetensors.torch.load_file(file)
            for name, tensor in self.saved_state().items():
                tensor.copy_(saved[name])
        self.folder.info["run_id"] = run_id
        if self.config.wandb.project and self._own_wandb is None:
            if open_wandb_run() is not None:
                raise UserError(TWO_WANDB_RUNS)
            self._own_wandb = open_wandb(self.folder, {}, self.console.say)
        self.start(step, tokens, open_wandb_run() if self._shares_wandb else None)
        self.console.say(
            f"Balancer {self.config.balancer.name} from step {step + 1}. Metrics: {self.folder.path}"
        )

    def wait(self) -> None:
        """Return once `load_run` can read the last step."""
        self._host_copy.wait()

    def close(self) -> None:
        self.flush()
        if self._own_wandb is not None:
            self.wandb_failsafe.call(self._own_wandb.finish)
        self.folder.unlock()

    def _copies(self, pattern: str) -> list[Any]:
        return sorted(self._states.glob(f"{pattern}.safetensors"), key=lambda file: file.stat().st_mtime_ns)

    def _refuse_overwriting(self, run_id: str, resumes: bool) -> None:
        path, info = self.folder.path, RUN.read(self.folder.path)
        steps: Any = Table(path, "steps", info["tables"]["steps"]).read()["step"] if "tables" in info else []
        if len(steps) and not resumes:
            raise UserError(
                f"{path} holds a run up to step {steps[-1]}, and this job would overwrite it from step 1: "
                "its optimizer has no saved balancer state. To resume, load the model's and the optimizer's "
                "state before the first step. To start again, remove the folder or choose another run_dir."
            )
        if len(steps) and info.get("run_id") != run_id:
            raise UserError(
                f"{path} holds another run than the one whose optimizer state was loaded. "
                "Load that run's checkpoint, or choose another run_dir."
            )


def _digest(state: str) -> str:
    return hashlib.sha256(state.encode()).hexdigest()[:16]
