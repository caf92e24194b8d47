"""`attach` as a callback for the `Trainer` of transformers."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from megatron_patches.balancers import Balancer
from megatron_patches.errors import UserError
from megatron_patches.integrations.attachment import Attachment, attach
from megatron_patches.integrations.checks import attach_config
from megatron_patches.integrations.forward_passes import DATA_PARALLEL


class BalancerTrainerCallback(TrainerCallback):
    """Balances and records the model of a `Trainer`, which builds its optimizer only once it trains.

        Trainer(..., callbacks=[BalancerTrainerCallback("id", run_dir="runs/id")])

    The arguments are those of `attach`. The default `run_dir` is `balancing/` in the `output_dir`.
    """

    def __init__(
        self,
        balancer: str | dict[str, Any] | Balancer | None = None,
        run_dir: str | Path = "",
        *,
        wandb: str | dict[str, str] | bool | None = None,
        **run: Any,
    ) -> None:
        attach_config(balancer, run_dir, wandb, run)  # refuses bad settings before the data is read
        self._balancer, self._run_dir = balancer, run_dir
        self._keywords: dict[str, Any] = run | {"wandb": wandb}
        self._attachment: Attachment | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if args.n_gpu > 1:
            raise UserError(DATA_PARALLEL)
        if args.deepspeed:
            raise UserError("DeepSpeed steps and saves its optimizer itself. Use DDP or FSDP2.")
        self.on_train_end(args, state, control)  # an earlier `train` may have ended in an error
        run_dir = self._run_dir or Path(args.output_dir, "balancing")
        self._attachment = attach(
            objects["model"], objects["optimizer"], self._balancer, run_dir, **self._keywords
        )

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._step_before = self._attachment.step if self._attachment else 0

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Record a step that the gradient scaler has kept from the optimizer, as the `Trainer` counts it."""
        if self._attachment and self._attachment.step == self._step_before:
            self._attachment.before_step()
            self._attachment.after_step(skipped=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._attachment:
            self._attachment.detach()
        self._attachment = None
