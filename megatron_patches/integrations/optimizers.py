"""Follow an optimizer: its steps, the steps that it skips, and the gradients that it never gets."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megatron_patches.errors import UserError
from megatron_patches.integrations.module_hooks import is_a, replaced

WITNESSES = 4


class Follower(Protocol):
    def before_step(self) -> None: ...
    def after_step(self, skipped: bool, grad_norm: Any = None) -> None: ...
    def discard_counts(self) -> None: ...
    def has_counts(self) -> bool: ...


def adapt_optimizer(optimizer: Any, chunks: list[nn.Module]) -> "OptimizerAdapter":
    return (MegatronOptimizer if is_a(optimizer, "MegatronOptimizer") else TorchOptimizer)(optimizer, chunks)


class OptimizerAdapter:
    """Making one refuses an optimizer that does not fit. Only `install` changes anything."""

    #: The torch optimizers within it.
    inner: list[torch.optim.Optimizer]

    def __init__(self, optimizer: Any, chunks: list[nn.Module]) -> None:
        self.optimizer, self.chunks = optimizer, chunks

    def install(self, hooks: ExitStack, follower: Follower) -> None:
        """Tell `follower` when gradients are zeroed. A subclass also tells it of each step."""
        hooks.enter_context(_calling_after(self.optimizer, "zero_grad", follower.discard_counts))
        for chunk in self.chunks:
            if hasattr(chunk, "zero_grad_buffer"):  # Megatron's DDP
                hooks.enter_context(_calling_after(chunk, "zero_grad_buffer", follower.discard_counts))

    def state_groups(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Those of one inner optimizer's parameter groups that carry our state."""
        return groups

    def lost_gradients(self) -> bool:
        """Whether the gradients since the last step have been thrown away, unseen by `install`'s hooks."""
        return False

    def has_gradients(self) -> bool:
        return False

    def steps_taken(self) -> int | None:
        """The optimizer's own count, 0 if it keeps none, and None while it has no state."""
        for inner in self.inner:
            for group in inner.param_groups:
                for state in filter(None, map(inner.state.get, group["params"])):
                    return int(state.get("step", group.get("step", 0)))
        return None


class TorchOptimizer(OptimizerAdapter):
    """Gradients can be dropped in many ways, so a few parameters serve as witnesses of them."""

    def __init__(self, optimizer: Any, chunks: list[nn.Module]) -> None:
        while isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer  # Accelerate's and Lightning's wrappers run no hooks
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(
                f"attach takes one optimizer, of torch or of Megatron, and got {type(optimizer).__name__}. "
                "Of several, pass one that steps at every step."
            )
        super().__init__(optimizer, chunks)
        self.inner = [optimizer]
        if {each for chunk in chunks for each in chunk.parameters()}.isdisjoint(self._parameters()):
            raise UserError(
                "The optimizer holds no parameter of this model. Build it from the model, after any sharding."
            )
        self._is_stepping = False
        self._watching: ExitStack | None = None
        #: For each witness that has had a gradient, whether that was other than zero.
        self._seen: dict[Tensor, Tensor] = {}

    def install(self, hooks: ExitStack, follower: Follower) -> None:
        def before(optimizer: Any, args: Any, kwargs: Any) -> None:
            # torch.distributed.checkpoint takes such a step only to make the optimizer build its state.
            is_dummy = not (
                follower.has_counts() or any(args[1:]) or kwargs.get("closure") or optimizer.state
            )
            self._is_stepping = not (is_dummy and all(each.get("lr") == 0 for each in optimizer.param_groups))
            if self._is_stepping:
                follower.before_step()

        def after(optimizer: Any, args: Any, kwargs: Any) -> None:
            if self._is_stepping:  # a subclass's step may call that of its base, which has the hooks too
                self._is_stepping = False
                follower.after_step(skipped=bool(getattr(optimizer, "found_inf", None)))
                self._stop_watching()

        hooks.enter_context(self.optimizer.register_step_pre_hook(torch.compiler.disable(before)))
        hooks.enter_context(self.optimizer.register_step_post_hook(torch.compiler.disable(after)))
        super().install(hooks, follower)
        hooks.callback(self._stop_watching)

    def state_groups(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return groups[:1]

    def lost_gradients(self) -> bool:
        """The first call in a step also picks its witnesses, as parameters may be frozen or swapped."""
        if self._watching is None:
            self._watching = ExitStack()
            # Megatron's DDP moves each gradient to `main_grad`, which would look like dropping it.
            learning = [p for p in self._parameters() if p.requires_grad and not hasattr(p, "main_grad")]
            small = [each for each in learning if each.dim() == 1] or learning
            for witness in small[:: -max(1, len(small) // WITNESSES)]:
                self._watching.enter_context(witness.register_post_accumulate_grad_hook(self._note))
        kept = [(was, _is_nonzero(each.grad)) for each, was in self._seen.items() if each.grad is not None]
        if not self._seen or any(now for _, now in kept) or (kept and not any(was for was, _ in kept)):
            return False
        self._seen = {}
        return True

    def has_gradients(self) -> bool:
        return any(each.grad is not None and _is_nonzero(each.grad) for each in self._parameters())

    def _parameters(self) -> list[Tensor]:
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def _note(self, witness: Tensor) -> None:
        if witness.grad is not None:
            self._seen[witness] = _is_nonzero(witness.grad)

    def _stop_watching(self) -> None:
        if self._watching is not None:
            self._watching.close()
        self._watching, self._seen = None, {}


class MegatronOptimizer(OptimizerAdapter):
    """Megatron matches saved parameter groups by their settings, so each of them carries our state."""

    def __init__(self, optimizer: Any, chunks: list[nn.Module]) -> None:
        super().__init__(optimizer, chunks)
        self.inner = _torch_optimizers(optimizer)

    def install(self, hooks: ExitStack, follower: Follower) -> None:
        original = self.optimizer.step

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            follower.before_step()
            result = original(*args, **kwargs)
            follower.after_step(skipped=not result[0], grad_norm=result[1])
            return result

        hooks.enter_context(replaced(self.optimizer, "step", step))
        super().install(hooks, follower)


def _torch_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    if hasattr(optimizer, "chained_optimizers"):
        return [inner for part in optimizer.chained_optimizers for inner in _torch_optimizers(part)]
    return [] if getattr(optimizer, "optimizer", None) is None else [optimizer.optimizer]


def _calling_after(owner: Any, name: str, then: Callable[[], None]) -> Any:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        then()
        return result

    return replaced(owner, name, method)


def _is_nonzero(gradient: Any) -> Tensor:
    """Of this rank's shard, so that no rank waits for another."""
    return (gradient.to_local() if is_a(gradient, "DTensor") else gradient).any()
