"""One job in its run folder: claim the folder, find where to start, and run Megatron's `pretrain`."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import rerun_state_machine as reruns
from megatron.core.enums import ModelType
from megatron.training import global_vars, pretrain
from megatron.training.callbacks import Callback, CallbackContext

from megatron_patches import optimizer
from megatron_patches.checkpoint import collective, find, repair, resharding
from megatron_patches.compat import async_worker, upstream
from megatron_patches.data import checks
from megatron_patches.errors import UserError
from megatron_patches.hooks import BalancerCallback
from megatron_patches.loggers.console import Progress
from megatron_patches.loggers.run_log import RunLog
from megatron_patches.loggers.wandb_session import open_wandb
from megatron_patches.megatron_args import async_save, batches, optimizer_state, stages
from megatron_patches.megatron_args.identity import public_arguments
from megatron_patches.megatron_args.recipe import DATA_CACHE
from megatron_patches.runs.folder import CHECKPOINTS
from megatron_patches.train import identity, provenance, splits, start
from megatron_patches.train.datasets import Datasets
from megatron_patches.train.forward import forward_step
from megatron_patches.train.job import Job
from megatron_patches.train.output import Output


class Session(Callback):
    """Runs one job. The last rank, which has the loss and wandb, owns the folder and the console."""

    def __init__(self, job: Job, output: Output) -> None:
        self.job, self.output = job, output
        self.path = Path(job.config.run.dir)
        self.last_step = batches.total_steps(vars(job.args))
        self.progress = Progress(output.console, self.last_step)
        self.balancing = BalancerCallback(job.config)
        self.is_owner = job.args.rank == job.args.world_size - 1
        async_worker.errors = output.errors
        self.datasets = Datasets(self.progress.say if self.is_owner else None)
        self.prefixes = splits.local_prefixes(job.run_config.data.dataset)
        self.wandb_run: Any = None
        #: The step that is being trained.
        self.step = 0
        self.has_ended = False

    def run(self, callbacks: Sequence[Callback] = ()) -> None:
        job = self.job
        async_save.refuse_if_impossible(vars(job.args), bool(job.hardware.gpu))
        if self.is_owner:
            self._claim_folder()
        optimizer.install(job.run_config)
        global_vars.set_run_config(job.run_config)
        if job.args.train_samples and job.args.step_batch_size_schedule:
            upstream.set_steps_of_sample_schedule(self.last_step)
        try:
            pretrain(
                job.run_config,
                self.datasets,
                ModelType.encoder_or_decoder,
                forward_step,
                callbacks=[self, self.datasets, self.balancing, *callbacks],
                suppress_microbatch_rampup_handling=True,  # or it would stop at each new batch size
            )
        except SystemExit as stop:
            self._check_exit(stop.code)
        self.balancing.checkpoints.wait()
        if self.is_owner:
            step = global_vars.get_train_state().iteration
            if self.balancing.log and self.balancing.log.folder.finished_step:
                self.progress.say(f"Finished at step {step}. See it with: idbal compare {self.path}")
            elif (saved := find.announced(self.path / CHECKPOINTS)) is None or (find.step_of(saved) != step):
                self.progress.say(f"Stopped at step {step}, which is not saved.")
            else:
                self.progress.say(f"Saved and stopped at step {step}. The same command resumes {self.path}.")
        dist.barrier()  # without it, a rank can abort while another is still leaving
        dist.destroy_process_group()

    def on_setup_start(self, context: CallbackContext) -> None:
        """Point Megatron at the run's last whole checkpoint, which the ranks verify together."""
        self.output.log_to(self.path / "logs" / f"rank{self.job.args.rank}.log")
        if self.is_owner:
            checks.require_fit(self.prefixes, global_vars.get_tokenizer().vocab_size)
        checkpoints, policy = self.balancing.checkpoints, global_vars.get_run_config().checkpoint
        checkpoints.require_shared_folder()
        candidates = collective.on_last_rank(lambda: find.newest_first(Path(policy.save)))
        choice = repair.choose(candidates, checkpoints.damage)
        collective.on_last_rank(lambda: self._go_on_from(choice))
        if choice.checkpoint:
            policy.load, policy.finetune, policy.ckpt_step = policy.save, False, None
            policy.load_optim = policy.load_rng = True
            policy.override_ckpt_iteration = None

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.step = context.train_state.iteration + 1

    def on_train_end(self, context: CallbackContext) -> None:
        self.has_ended = True

    def _note_new_length(self, checkpoint: Path) -> None:
        args, saved = self.job.args, resharding.saved_config(checkpoint)["train"]
        unit, decay = ("train_samples", "samples") if args.train_samples else ("train_iters", "iters")
        stretches = not (
            args.lr_decay_style == "constant" or args.max_steps or getattr(args, f"lr_decay_{decay}")
        )
        if stretches and saved[unit] != getattr(args, unit):
            self.progress.say(
                f"megatron.{unit} was {saved[unit]}. As megatron.lr_decay_{decay} is not set, "
                "the learning rate now follows the schedule for the new length."
            )

    def _check_exit(self, code: Any) -> None:
        """Raise unless Megatron has ended normally. It also exits with status 0 after an error."""
        if code in (reruns.EXIT_CODE_RESUME_TO_DISAMBIGUATE, reruns.EXIT_CODE_FAILED_ON_RESULT_VALIDATION):
            raise UserError(
                f"Megatron's rerun machine has rejected step {self.step} (status {code}); the step is not "
                "saved. The same command tries it again."
            )
        if code or not self.has_ended:
            raise UserError(f"Megatron stopped with status {code or 0}:\n{self.output.last_lines(6)}")

    def _claim_folder(self) -> None:
        job = self.job
        start.check_start(job.config, job.flags, self.prefixes)
        if continued := start.continued_checkpoint(job.config, job.flags):
            optimizer_state.check_muon_can_load(continued, job.args)
        flags, resolved = identity.identity_of(job), replace(job.config, megatron=job.resolved_flags())
        self.datasets.fingerprints = identity.fingerprints(job)
        content = identity.content(job, self.datasets.fingerprints)
        self.balancing.log = RunLog(resolved, flags.settings, flags.layout, content, self.progress, flags)
        folder = self.balancing.log.folder

        if not (self.path / DATA_CACHE / self.datasets.cache_key).exists():  # it is for other data
            shutil.rmtree(self.path / DATA_CACHE, ignore_errors=True)
        provenance.record(job, folder.info)
        self.output.log_to(self.path / "logs" / f"rank{job.args.rank}.log")
        if job.config.wandb.project:
            self.wandb_run = open_wandb(folder, public_arguments(job.args), self.progress.say)

    def _go_on_from(self, choice: repair.Choice) -> None:
        """The owner repairs the checkpoints' folder, and says where the job starts."""
        assert self.balancing.log is not None
        job, say, folder = self.job, self.progress.say, self.balancing.log.folder
        if choice.checkpoint and folder.finished_step in map(find.step_of, choice.broken):
            folder.mark_finished(None)
        repair.resume_from(self.path / CHECKPOINTS, choice, say)
        resuming = f", resuming after step {find.step_of(choice.checkpoint)}" if choice.checkpoint else ""
        say(f"{job.hardware.describe(job.args)}; balancer {job.config.balancer.name}; {self.path}{resuming}")
        for note in (*job.notes, *stages.notes(job.resolved_flags(), job.flags)):
            say(note)
        if choice.checkpoint:
            self._note_new_length(choice.checkpoint)
