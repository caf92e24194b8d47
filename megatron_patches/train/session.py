"""One job in its run folder: claim the folder, find where to start, and run Megatron's `pretrain`."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import rerun_state_machine as reruns
from megatron.core.enums import ModelType
from megatron.training import checkpointing, global_vars, pretrain
from megatron.training.callbacks import Callback, CallbackContext

from megatron_patches.checkpoint import find, repair, resharding
from megatron_patches.compat import upstream
from megatron_patches.data import checks
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN
from megatron_patches.hooks import BalancerCallback
from megatron_patches.loggers.console import Progress
from megatron_patches.loggers.run_log import RunLog
from megatron_patches.loggers.wandb_session import open_wandb
from megatron_patches.megatron_args import batches
from megatron_patches.megatron_args.identity import RunIdentity, public_arguments
from megatron_patches.megatron_args.recipe import DATA_CACHE
from megatron_patches.runs.folder import CHECKPOINTS
from megatron_patches.train import splits
from megatron_patches.train.datasets import Datasets
from megatron_patches.train.forward import forward_step
from megatron_patches.train.job import Job
from megatron_patches.train.output import Output

#: Flags that say how to read `load`. They hold for a run's first job; a resume takes everything.
_START_FLAGS = ("ckpt_step", "finetune", "no_load_optim", "no_load_rng", "override_ckpt_iteration")


class Session(Callback):
    """Runs one job. The last rank, which has the loss and wandb, owns the folder and the console."""

    def __init__(self, job: Job, output: Output) -> None:
        self.job, self.output = job, output
        self.path = Path(job.config.run.dir)
        self.last_step = batches.total_steps(vars(job.args))
        self.progress = Progress(output.console, self.last_step)
        self.balancing = BalancerCallback(job.config)
        self.is_owner = job.args.rank == job.args.world_size - 1
        self.datasets = Datasets(self.progress.say if self.is_owner else None)
        self.prefixes = splits.local_prefixes(job.run_config.data.dataset)
        self.wandb_run: Any = None
        #: The step that is being trained.
        self.step = 0
        self.has_ended = False

    def run(self, callbacks: Sequence[Callback] = ()) -> None:
        job = self.job
        if self.is_owner:
            self._claim_folder()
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
        """Point Megatron at the run's own checkpoint, which the owner has repaired by now."""
        self.output.log_to(self.path / "logs" / f"rank{self.job.args.rank}.log")
        if self.is_owner:
            checks.require_fit(self.prefixes, global_vars.get_tokenizer().vocab_size)
        policy = global_vars.get_run_config().checkpoint
        if checkpointing.checkpoint_exists(policy.save):
            policy.load, policy.finetune, policy.ckpt_step = policy.save, False, None
            policy.load_optim = policy.load_rng = True
            policy.override_ckpt_iteration = None
            self._note_new_length(Path(checkpointing.get_load_checkpoint_path(policy.save, policy)))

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
        if self.is_owner and stretches and saved[unit] != getattr(args, unit):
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

    def _refuse_start_at_the_end(self, start: Path) -> None:
        args, last = self.job.args, find.announced(start)
        if args.pretrained_checkpoint or args.finetune or args.skip_train or args.override_ckpt_iteration:
            return
        step = args.ckpt_step or (find.step_of(last) if last else 0)
        if step >= self.last_step:
            raise UserError(
                f"megatron.load is at step {step}, and this run ends at step {self.last_step}. Raise "
                "megatron.train_iters, or use megatron.pretrained_checkpoint to count from 0."
            )

    def _claim_folder(self) -> None:
        job, say = self.job, self.progress.say
        identity = RunIdentity(job.config, job.args, job.data.fingerprint, job.resolved_flags())
        settings, layout = identity.settings, identity.layout
        layout["megatron.train_iters"] = self.last_step
        settings["tokenizer"] = job.data.tokenizer and job.data.tokenizer["sha256"][:16]
        start = job.flags.get("pretrained_checkpoint") or job.flags.get("load")
        settings["started_from"] = _origin(job.resolved_flags())
        root = self.path / CHECKPOINTS
        if start and not checkpointing.checkpoint_exists(str(root)):
            _check_start(Path(start), job.args.ckpt_step, checks.common_tokenizer(self.prefixes))
            self._refuse_start_at_the_end(Path(start))
        resolved = replace(job.config, megatron=job.resolved_flags())
        self.balancing.log = RunLog(resolved, settings, layout, self._content(), self.progress, identity)
        folder = self.balancing.log.folder

        checkpoint = find.last_whole(root)
        step = find.step_of(checkpoint) if checkpoint else 0
        if step > self.last_step:
            raise UserError(
                f"{self.path} is already at step {step}, past megatron.train_iters={self.last_step}."
            )
        if (
            checkpoint
            and folder.finished_step > step
            and (root / f"iter_{folder.finished_step:07d}").exists()
        ):
            folder.mark_finished(None)
        repair.resume_from(root, checkpoint, say)
        if job.args.save_retain_interval:
            repair.finish_deleting(root, job.args.save_retain_interval)
        if not (self.path / DATA_CACHE / self.datasets.cache_key).exists():  # it is for other data
            shutil.rmtree(self.path / DATA_CACHE, ignore_errors=True)
        if job.data.tokenizer_file:
            shutil.copyfile(job.data.tokenizer_file, self.path / job.data.tokenizer_file.name)
            folder.info["tokenizer"] = job.data.tokenizer

        resuming = f", resuming after step {step}" if step else ""
        say(f"{job.hardware.describe(job.args)}; balancer {job.config.balancer.name}; {self.path}{resuming}")
        for note in job.notes:
            say(note)
        self.output.log_to(self.path / "logs" / f"rank{job.args.rank}.log")
        if job.config.wandb.project:
            self.wandb_run = open_wandb(folder, public_arguments(job.args), say)

    def _content(self) -> list[str]:
        """The training data's weights and fingerprints. Also gives the data sets theirs."""
        config = self.job.run_config.data.dataset
        names = {prefix: prefix for prefix in splits.prefixes(config)} | checks.fingerprints(self.prefixes)
        self.datasets.fingerprints = names
        prefixes, weights = splits.blends(config)[0] or ([], None)
        return [*map(str, weights or ()), *(names[prefix] for prefix in prefixes)]


def _origin(flags: dict[str, Any]) -> str | None:
    """Where the run's first job starts, as the user wrote it: the source may be gone when the run resumes."""
    sources = [f"{name}={Path(flags[name])}" for name in ("load", "pretrained_checkpoint") if flags.get(name)]
    options = [f"{name}={flags[name]}" for name in _START_FLAGS if flags.get(name)]
    if options and not sources:
        raise UserError(
            f"megatron.{options[0]} needs megatron.load. A run always resumes from its last checkpoint; "
            "to start from anything else, choose a new run.dir and add megatron.load=RUN."
        )
    return " ".join(sources + options) or None


def _check_start(start: Path, step: int | None, tokenizer: str | None) -> None:
    """Refuse a `load` that names no whole checkpoint. Megatron would start from random weights."""
    if not checkpointing.checkpoint_exists(str(start)):
        raise UserError(
            f"{start} holds no checkpoint. Name a run folder, or the folder with Megatron's iter_* folders."
        )
    if (start.parent / RUN.file).exists():
        source = start / f"iter_{step:07d}" if step else find.announced(start)
        if source and (reason := find.damage(source)):
            raise UserError(
                f"{source} is not a whole checkpoint: {reason}. Set megatron.ckpt_step to another."
            )
        theirs = RUN.read(start.parent)["settings"].get("tokenizer")
        if theirs and tokenizer and theirs != tokenizer:
            raise UserError(
                f"The data's tokenizer does not fit the model in {start.parent}, which was trained with "
                f"another. Prepare the data with --tokenizer {start.parent}."
            )
