"""The callback through which `idbal train`, `idbal wrap` and other teams' scripts all balance."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import checkpointing, global_vars, is_last_rank
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import LookAhead, ScoreHistogram
from megatron_patches.balancing import Controller
from megatron_patches.checkpoint import contents
from megatron_patches.compat import async_worker, emerging, padding, scheduler, upstream
from megatron_patches.config import Config
from megatron_patches.config.schema import config_for_script, default_folder
from megatron_patches.errors import NotFinite, UserError
from megatron_patches.hooks.calibration import Calibration
from megatron_patches.hooks.checkpoints import Checkpoints, fit_optimizer_to
from megatron_patches.hooks.histograms import Histograms
from megatron_patches.hooks.look_ahead import DriftCollector
from megatron_patches.hooks.router_setup import RouterSetup
from megatron_patches.integrations.megatron_routers import find_routers
from megatron_patches.loggers.run_log import RunLog
from megatron_patches.megatron_args import async_save, balancer_flags
from megatron_patches.megatron_args.identity import RunIdentity
from megatron_patches.megatron_args.saved_routing import GIVEN


class BalancerCallback(Callback):
    """Balances and records any MoE model that Megatron's `pretrain` trains.

        pretrain(..., callbacks=[BalancerCallback("id", run_dir="runs/id")])

    `balancer` is a name, a mapping as under `balancer:` in YAML, or a rule such as `IDBalancer(kd=0)`.
    Further keywords are those under `run:`. Of a whole `Config`, they replace the settings that they name.
    """

    def __init__(
        self,
        balancer: str | dict[str, Any] | Balancer | Config | None = None,
        run_dir: str | Path = "",
        **run: int,
    ) -> None:
        upstream.pickle_tensors_as_zip_files()
        upstream.read_indices_of_newer_versions()
        async_worker.tie_workers_to_their_rank()
        self.config = config_for_script(balancer, run_dir, run)
        #: On the last rank. `idbal train` sets it, having opened it before Megatron starts.
        self.log: RunLog | None = None
        self.checkpoints = Checkpoints()
        self._loaded: str | None = None
        #: The samples that had been read after the last recorded step.
        self._samples = 0

    def on_setup_start(self, context: CallbackContext) -> None:
        args, balancer = global_vars.get_args(), self.config.balancer
        if context.user_state.setdefault("id_balancing", self) is not self:
            raise UserError(
                "Two balancers would move the same biases. Keep one BalancerCallback, or `idbal wrap`."
            )
        self._routing = RouterSetup(self.config, is_resolved=self.log is not None)
        balancer_flags.refuse_unsupported(args, balancer)
        async_save.refuse_if_impossible(vars(args), torch.cuda.is_available())
        self._end_review = upstream.review_checkpoint_requests(self._review)
        if is_last_rank() and self.log is None:
            data = args.data_path or args.train_data_path or args.data_args_path
            identity = RunIdentity(self.config, args, data or args.per_split_data_args_path)
            identity.facts |= self._routing.facts()
            beside_checkpoints = args.save and Path(args.save, "balancing")
            folder = self.config.run.dir or beside_checkpoints
            self.config = self.config.in_folder(folder or default_folder(self.config, identity.settings))
            self.log = RunLog(self.config, identity.settings, identity.layout, flags=identity)
            sets = f"; it sets {', '.join(self._routing.changed)}" if self._routing.changed else ""
            self.log.console.say(f"Balancer {balancer.name}{sets}. Metrics: {self.log.folder.path}")
        for note in self._routing.notes(self.log.folder.info[GIVEN]) if self.log else ():
            self._say(note)
        if source := self.checkpoints.before_load(self._say):
            fit_optimizer_to(source)
        scheduler.keep_parameter_group_settings()
        if args.optimizer not in ("adam", "sgd"):
            emerging.adapt_emerging_optimizers()
        if self.log and (wandb := global_vars.get_wandb_writer()):
            upstream.replace_wandb_writer(self.log.wandb_failsafe.around(wandb))

    def on_data_init_start(self, context: CallbackContext) -> None:
        """Make the controller and restore its state, now that the model is built and loaded."""
        self._end_review()
        padding.scatter_padding_mask_on_every_stage()
        config, balancer = get_model_config(context.model[0]), self.config.balancer
        self.counters = find_routers(context.model)
        self._routing.check([counter.router for counter in self.counters])

        def collector(request: Any, counters: dict[int, Any]) -> Any:
            if isinstance(request, LookAhead):
                self._calibration = Calibration()
                return DriftCollector(context, counters, config.moe_router_topk, self._calibration.schedule)
            if isinstance(request, ScoreHistogram) and self._routing.has_histogram:
                return Histograms(request, counters, config.num_moe_experts)
            return None

        device = torch.empty(0, device=torch.cuda.current_device()).device
        shape = config.num_moe_experts, config.moe_router_topk
        self.controller = Controller([*self.counters], balancer, *shape, device, collectors=collector)
        self.controller.description["biased"] = self._routing.has_bias  # also a checkpoint's, under `none`
        self.checkpoints.before_training(context, self._say)
        if self.log:
            self.log.watch(self.controller, config.expert_model_parallel_size)
            contents.save_with(unwrap_model(context.model[0]), self._saved_state)
        if context.train_state.iteration > 0 and self._loaded is not None:
            contents.load_state(self._loaded, self._saved_state())

    def on_train_start(self, context: CallbackContext) -> None:
        config = get_model_config(context.model[0])
        finalize = config.finalize_model_grads_func or finalize_model_grads

        def finalize_without_bias_update(*args: Any, **kwargs: Any) -> None:
            self.controller.end_attempt()
            with _frozen_biases([counter.router for counter in self.counters]):
                finalize(*args, **kwargs)

        config.finalize_model_grads_func = finalize_without_bias_update
        if self.log:
            self._start_log(self.log, context.train_state)
        if isinstance(request := self.config.balancer_at(1).statistics(), LookAhead):
            self._calibration.run(self.controller, request, self._loaded is None, self._say)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.on_log(context)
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
        if self.log:
            samples = context.train_state.consumed_train_samples
            passed_over, self._samples = samples - self._samples, samples + get_current_global_batch_size()
            self.log.step(
                sums_RX,
                {"step": step, "skipped": skipped, "step_seconds": time.perf_counter() - self._began},
                passed_over * global_vars.get_args().seq_length,  # by `iterations_to_skip`
                lm_loss=(context.loss_dict or {}).get("lm loss"),
                grad_norm=context.grad_norm,
                look_ahead_seconds=getattr(self.controller.collector, "seconds", None),
            )

    def on_log(self, context: CallbackContext) -> None:
        if self.log:
            self.log.poll()

    def on_eval_start(self, context: CallbackContext) -> None:
        self.controller.begin_validation()

    def on_eval_end(self, context: CallbackContext) -> None:
        counts_RE = self.controller.end_validation()
        if self.log:
            loss = float((context.total_loss_dict or {}).get("lm loss", math.nan))
            self.log.validation(context.train_state.iteration, loss, counts_RE)

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self.checkpoints.after_save(context.durable_iteration)
        self._mark_if_finished(context, context.durable_iteration)

    def on_train_end(self, context: CallbackContext) -> None:
        if self.log:
            self.log.flush()
        state, policy = context.train_state, global_vars.get_run_config().checkpoint
        if not policy.save or state.iteration == state.resume_iteration:
            self._mark_if_finished(context, state.iteration)

    def _say(self, line: str) -> None:
        if self.log:
            self.log.console.say(line)

    def _review(self, request: dict[str, Any], directory: str) -> None:
        contents.review_request(request, directory, self.config.balancer.biased)
        self._loaded = directory  # by the time that we read our part, a newer one may be the latest

    def _saved_state(self) -> dict[str, Tensor]:
        return self.controller.saved_state() | (self.log.saved_state() if self.log else {})

    def _start_log(self, log: RunLog, state: Any) -> None:
        saves = global_vars.get_run_config().checkpoint.save
        if state.iteration == 0 and "tables" in log.folder.info and checkpointing.checkpoint_exists(saves):
            raise UserError(
                f"This job starts at step 1 and would overwrite the run in {log.folder.path}. "
                f"Resume it with --load {saves} and without --finetune, or choose other folders."
            )
        tokens = state.consumed_train_samples * global_vars.get_args().seq_length
        wandb, tensorboard = global_vars.get_wandb_writer(), global_vars.get_tensorboard_writer()
        skipped = state.iteration - log.start(state.iteration, tokens, wandb and wandb.run, tensorboard)
        self._samples = state.consumed_train_samples - skipped * get_current_global_batch_size()

    def _mark_if_finished(self, context: CallbackContext, step: int) -> None:
        plan, state = global_vars.get_run_config().train, context.train_state
        read_all = step == state.iteration and state.consumed_train_samples >= (
            plan.train_samples or math.inf
        )
        if (read_all or step >= plan.train_iters) and self.log:
            self.log.folder.mark_finished(step)


@contextmanager
def _frozen_biases(routers: list[Any]) -> Iterator[None]:
    """Keep Megatron's own bias update out: it precedes the optimizer, so it also acts on skipped steps."""
    before = [router.frozen_expert_bias for router in routers]
    for router in routers:
        router.frozen_expert_bias = True
    try:
        yield
    finally:
        for router, was_frozen in zip(routers, before, strict=True):
            router.frozen_expert_bias = was_frozen
