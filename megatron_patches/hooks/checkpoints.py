"""Verify the checkpoint that Megatron loads, and give each that it saves its checksums."""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path

from megatron.training import global_vars
from megatron.training.callbacks import CallbackContext

from megatron_patches.checkpoint import checksums, collective, find, repair, retention, storage, verify
from megatron_patches.compat.checkpoints import keep_previous_checkpoint
from megatron_patches.errors import UserError
from megatron_patches.formats import RUN
from megatron_patches.hooks import save_check
from megatron_patches.megatron_args import optimizer_state, saved_layout


class Checkpoints:
    """All ranks call each method together."""

    def __init__(self) -> None:
        self._verified: dict[Path, str | None] = {}
        self._is_shared = False
        self._deleting: threading.Thread | None = None

    def require_shared_folder(self) -> None:
        """This comes first: a node that lacks the mount would take every checkpoint for damaged."""
        if not self._is_shared and (root := _save_folder()):
            storage.require_shared(root)
        self._is_shared = True

    def damage(self, checkpoint: Path, ours: bool = True) -> str | None:
        """`verify.damage`, once for each checkpoint."""
        if checkpoint not in self._verified:
            self._verified[checkpoint] = verify.damage(checkpoint, ours)
        return self._verified[checkpoint]

    def before_load(self, say: Callable[[str], None]) -> Path | None:
        """Return the checkpoint that Megatron will load, verified. Only a resume falls back to another."""
        policy = global_vars.get_run_config().checkpoint
        self.require_shared_folder()
        if root := _save_folder():
            keep_previous_checkpoint()
            if (
                is_local(policy.load)
                and not policy.ckpt_step
                and Path(policy.load).resolve() == root.resolve()
            ):
                self._fall_back(root, say)
        roots = (Path(root) for root in (policy.load, policy.pretrained_checkpoint) if is_local(root))
        sources = (find.pointed_at(root, policy.ckpt_step) for root in roots)
        source = collective.on_last_rank(lambda: next(filter(None, sources), None))
        if source and (reason := self.damage(source, is_in_run_folder(source))):
            raise not_whole(source, reason)
        return source

    def before_training(self, context: CallbackContext, say: Callable[[str], None]) -> None:
        if _save_folder():
            save_check.require_can_save(context, say)

    def after_save(self, step: int) -> None:
        policy = global_vars.get_run_config().checkpoint
        if not (root := _save_folder()) or global_vars.get_run_config().train.freeze_all_layers:
            return
        rank, ranks = collective.place()
        checksums.write(find.at_step(root, step))
        if policy.save_retain_interval and rank == ranks - 1:
            self.wait()
            arguments = (root, step, policy.save_retain_interval)
            self._deleting = threading.Thread(target=retention.delete_old, args=arguments)
            self._deleting.start()

    def wait(self) -> None:
        """Wait until the old checkpoints are deleted."""
        if self._deleting is not None:
            self._deleting.join()

    def _fall_back(self, root: Path, say: Callable[[str], None]) -> None:
        candidates, pointers_are_whole = collective.on_last_rank(lambda: _candidates(root))
        choice = repair.choose(candidates, functools.partial(self.damage, ours=False))
        if choice.broken or not pointers_are_whole:
            collective.on_last_rank(lambda: repair.resume_from(root, choice, say))


def fit_optimizer_to(source: Path) -> None:
    """If the job loads the optimizer's state, take its bucket size, and refuse what cannot load it."""
    config, args = global_vars.get_run_config(), global_vars.get_args()
    policy = config.checkpoint
    is_continued = is_local(policy.load) and source.parent.resolve() == Path(policy.load).resolve()
    if (
        not (is_continued and policy.load_optim)
        or policy.finetune
        or config.validation.skip_train
        or source.name == "release"
    ):
        return

    def check() -> int | None:
        saved_layout.check_layout_can_load(source, vars(args), getattr(config.model, "stock_parts", None))
        optimizer_state.check_optimizer_can_load(source, args)
        return saved_layout.kept_bucket_size(source)

    size = collective.on_last_rank(check)
    if size and config.ddp.bucket_size is None and config.ddp.num_buckets is None:
        config.ddp.bucket_size = size


def _save_folder() -> Path | None:
    save = global_vars.get_run_config().checkpoint.save
    return Path(save) if is_local(save) and not collective.is_pretended() else None


def is_local(root: str | None) -> bool:
    """A script may also name an object store."""
    return bool(root) and "://" not in str(root)


def is_in_run_folder(checkpoint: Path) -> bool:
    return (checkpoint.parent.parent / RUN.file).exists()


def not_whole(source: Path, reason: str) -> UserError:
    steps = ", ".join(str(find.step_of(path)) for path in find.newest_first(source.parent) if path != source)
    way_out = f"Set megatron.ckpt_step to another: {steps}" if steps else "There is no other beside it"
    return UserError(f"{source} is not a whole checkpoint: {reason}. {way_out}.")


def _candidates(root: Path) -> tuple[list[Path], bool]:
    """The checkpoints up to the one that Megatron's pointers name, and whether those can be trusted."""
    with contextlib.suppress(checksums.Damaged):
        latest = find.pointed_at(root)
        if latest is None or latest.name == "release":
            return [], True
        return [path for path in find.newest_first(root) if path <= latest], latest.exists()
    return [path for path in find.newest_first(root) if find.was_finished(path)], False
