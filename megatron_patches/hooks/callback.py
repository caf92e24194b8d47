"""The callback through which `idbal train`, `idbal wrap` and other teams' scripts all balance."""

import functools
import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import checkpointing, global_vars, is_last_rank
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_patches.balancers import AdaptiveBalancer, Balancer
from megatron_patches.compat import padding, upstream
from megatron_patches.compat.patch import require_supported_megatron
from megatron_patches.config import Config, build_config
from megatron_patches.config.schema import default_folder
from megatron_patches.errors import UserError
from megatron_patches.hooks import checkpoint, resharding, settings
from megatron_patches.hooks.calibration import Calibration
from megatron_patches.hooks.controller import Controller
from megatron_patches.hooks.handover import Handover
from megatron_patches.runs.alarms import Alarms
from megatron_patches.runs.console import Messages
from megatron_patches.runs.dashboards import TensorBoard, Wandb
from megatron_patches.runs.failsafe import Failsafe
from megatron_patches.runs.folder import RunFolder
from megatron_patches.runs.metrics import Array, Monitor
from megatron_patches.runs.recorder import Listener, NotFinite, Recorder


class BalancerCallback(Callback):
    """Balances and records any MoE model that Megatron's `pretrain` trains.

        pretrain(..., callbacks=[BalancerCallback("id", run_dir="runs/id")])

    `balancer` is a name, a mapping as under `balancer:` in YAML, or a rule such as `IDBalancer(kd=0)`.
    Further keywords are those under `run:`.
    """

    def __init__(
        self, balancer: str | dict[str, Any] | Balancer | Config = "id", run_dir: str | Path = "", **run: int
    ) -> None:
        require_supported_megatron()
        upstream.pickle_tensors_as_zip_files()
        if isinstance(balancer, Balancer):
            balancer = {"name": balancer.name, **asdict(balancer)}
        if not isinstance(balancer, Config):
            tree = {"balancer": balancer, "run": {"dir": run_dir, **run}}
            balancer = build_config(tree | {"architecture": "megatron", "kernels": "megatron"})
        self.config = balancer
        #: `idbal train` sets these two, having opened them before Megatron starts.
        self.folder: RunFolder | None = None
        self.console = Messages(sys.stderr)
        self.recorder: Recorder | None = None
        self._handover = Handover()
        self._loaded: str | None = None

    def on_setup_start(self, context: CallbackContext) -> None:
        args, balancer = global_vars.get_args(), self.config.balancer
        if context.user_state.setdefault("id_balancing", self) is not self:
            raise UserError(
                "Two balancers would move the same biases. Keep one BalancerCallback, or `idbal wrap`."
            )
        settings.refuse_unsupported(args, balancer)
        changed = []
        for name, value in settings.router_settings(balancer).items():
            if getattr(args, name) != value:
                changed.append(f"{name}={value}")
            setattr(args, name, value)
            setattr(global_vars.get_run_config().model.transformer, name, value)
        self._end_review = upstream.review_checkpoint_requests(self._review)
        if is_last_rank() and self.folder is None:
            data = args.data_path or args.train_data_path or args.data_args_path
            identity = settings.run_identity(self.config, args, data or args.per_split_data_args_path)
            beside_checkpoints = args.save and Path(args.save, "balancing")
            folder = self.config.run.dir or beside_checkpoints or default_folder(self.config, identity[0])
            self.config = self.config.in_folder(folder)
            self.folder = RunFolder(self.config.to_tree(), *identity)
            sets = f"; it sets {', '.join(changed)}" if changed else ""
            self.console.say(f"Balancer {balancer.name}{sets}. Metrics: {self.folder.path}")
        _check_optimizer()
        if wandb := global_vars.get_wandb_writer():
            self._wandb = Failsafe("wandb", self.console.say)
            upstream.replace_wandb_writer(self._wandb.around(wandb))

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The model is built and loaded."""
        self._end_review()
        padding.scatter_padding_mask_on_every_stage()
        config, start_step = get_model_config(context.model[0]), context.train_state.iteration
        self.controller = Controller(context.model, self.config.balancer, config, context.optimizer)
        if isinstance(self.config.balancer, AdaptiveBalancer):
            self._calibration = Calibration()
        memory = Monitor.fresh_memory(self.controller.state.bias.cpu().numpy())
        self._monitor = Monitor(
            config.moe_router_topk, config.expert_model_parallel_size, self.config.run.window, memory
        )
        if start_step > 0 and self._loaded is not None:
            checkpoint.load_state(self._loaded, self._state_tensors())
        if self.folder is not None:
            checkpoint.save_with(unwrap_model(context.model[0]), self._flushed_state)

    def on_train_start(self, context: CallbackContext) -> None:
        config = get_model_config(context.model[0])
        finalize = config.finalize_model_grads_func or finalize_model_grads

        def finalize_without_bias_update(*args: Any, **kwargs: Any) -> None:
            with self.controller.finishing_gradients():
                finalize(*args, **kwargs)

        config.finalize_model_grads_func = finalize_without_bias_update
        if self.folder is not None:
            self.recorder = self._open_recorder(self.folder, context.train_state.iteration)
            self._pads = _pads_so_far(self.recorder.tables["steps"].read(), context.train_state)
        if isinstance(rule := self.config.balancer_at(1), AdaptiveBalancer):
            self._calibration.run(self.controller, rule, self.console.say if self.folder else lambda _: None)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._handover.poll()
        self._began = time.perf_counter()
        step = context.train_state.iteration + 1
        self.controller.begin_step(
            self.config.balancer_at(step), detailed=step % self.config.run.signals_every == 0
        )

    def on_train_step_end(self, context: CallbackContext) -> None:
        step, skipped = context.train_state.iteration + 1, bool(context.skipped_iter)
        if not skipped and isinstance(context.grad_norm, float) and not math.isfinite(context.grad_norm):
            raise NotFinite("gradient norm", context.grad_norm, step)
        sums_RX = self.controller.end_step(skipped)
        if self.recorder is None:
            return
        batch, length = get_current_global_batch_size(), global_vars.get_args().seq_length
        tokens = (context.train_state.consumed_train_samples + batch) * length
        values = {"step": step, "skipped": skipped, "tokens": tokens}
        values["step_seconds"] = time.perf_counter() - self._began
        tensors = {
            "lm_loss": (context.loss_dict or {}).get("lm loss"),
            "grad_norm": context.grad_norm,
            "gate_share": getattr(self.controller.state, "gate_share", None),
        }
        self._handover.send(
            functools.partial(self._record, values, batch * length),
            sums_RX=sums_RX,
            bias_RE=self.controller.state.bias,
            **{name: torch.as_tensor(value) for name, value in tensors.items() if value is not None},
        )

    def on_log(self, context: CallbackContext) -> None:
        self._handover.poll()

    def on_eval_start(self, context: CallbackContext) -> None:
        self.controller.switch.validating = True

    def on_eval_end(self, context: CallbackContext) -> None:
        counts_RE = self.controller.end_validation()
        if self.recorder is not None:
            self._handover.wait()
            loss = float((context.total_loss_dict or {}).get("lm loss", math.nan))
            self.recorder.validation(context.train_state.iteration, loss, counts_RE.cpu().numpy())

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self._mark_if_finished(context, context.durable_iteration)

    def on_train_end(self, context: CallbackContext) -> None:
        self.flush()
        state, policy = context.train_state, global_vars.get_run_config().checkpoint
        if not policy.save or state.iteration == state.resume_iteration:
            self._mark_if_finished(context, state.iteration)

    def flush(self) -> None:
        """Write out every step so far."""
        if self.recorder is not None:
            self._handover.wait()
            self.recorder.flush()

    def _review(self, request: dict[str, Any], directory: str) -> None:
        checkpoint.review_request(request, directory, self.config.balancer.biased)
        self._loaded = directory  # by the time that we read our part, a newer one may be the latest

    def _record(
        self, values: dict[str, Any], positions: int, sums_RX: Array, bias_RE: Array, **arrived: Array
    ) -> None:
        """The step's `positions` that the first router did not count were pads."""
        assert self.recorder is not None
        self._pads += max(0, positions - int(sums_RX[0, : bias_RE.shape[1]].sum()) // self._monitor.topk)
        values["tokens"] -= self._pads
        self.recorder.step(values | arrived, sums_RX, bias_RE)

    def _open_recorder(self, folder: RunFolder, start_step: int) -> Recorder:
        saves = global_vars.get_run_config().checkpoint.save
        if start_step == 0 and "tables" in folder.info and checkpointing.checkpoint_exists(saves):
            raise UserError(
                f"This job starts at step 1 and would overwrite the run in {folder.path}. "
                f"Resume it with --load {saves} and without --finetune, or choose other folders."
            )
        listeners: list[Listener] = [self.console]
        if wandb := global_vars.get_wandb_writer():
            listeners.append(self._wandb.around(Wandb(wandb.run, folder.config)))
        if writer := global_vars.get_tensorboard_writer():
            listeners.append(TensorBoard(writer))
        routers, balancer = self.controller.description, self.config.balancer
        alarms = Alarms(routers, balancer.name, balancer.gains, self.config.run.window)
        return Recorder(folder, routers, start_step, self._monitor, alarms, listeners)

    def _state_tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds beside the routers' biases. Loading fills these in place."""
        state = self.controller.state._asdict()
        tensors = {
            f"{self.config.balancer.name}.{key}": value for key, value in state.items() if key != "bias"
        }
        return tensors | {
            f"monitor.{key}": torch.from_numpy(value) for key, value in self._monitor.memory.items()
        }

    def _flushed_state(self) -> dict[str, Tensor]:
        self.flush()  # so that the metrics never end before the checkpoint does
        return self._state_tensors()

    def _mark_if_finished(self, context: CallbackContext, step: int) -> None:
        plan, state = global_vars.get_run_config().train, context.train_state
        read_all = step == state.iteration and state.consumed_train_samples >= (
            plan.train_samples or math.inf
        )
        if (read_all or step >= plan.train_iters) and self.folder is not None:
            self.folder.mark_finished(step)


def _pads_so_far(history: Array, state: Any) -> int:
    """What a resumed run's last record lacks of the positions that it had read."""
    if not len(history):
        return 0
    skipped = (state.iteration - int(history["step"][-1])) * get_current_global_batch_size()
    positions = (state.consumed_train_samples - skipped) * global_vars.get_args().seq_length
    return max(0, int(positions - history["tokens"][-1]))


def _check_optimizer() -> None:
    run_config = global_vars.get_run_config()
    policy = run_config.checkpoint
    continues = policy.load_optim and not (policy.finetune or run_config.validation.skip_train)
    if continues and checkpointing.checkpoint_exists(policy.load):
        source = Path(checkpointing.get_load_checkpoint_path(policy.load, policy))  # a broadcast
        if is_last_rank() and source.name != "release":
            resharding.check_optimizer_can_load(source, global_vars.get_args(), run_config.model)
