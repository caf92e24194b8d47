"""Make counts follow gradients: stage each forward pass's sums, and commit them when its backward starts.

So evaluation, generation and reference passes add nothing, and a recomputed layer counts once.
"""

import functools
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from megatron_patches.balancing import RouterCounter, RouterSums, in_backward
from megatron_patches.balancing.fixed_point import to_integers
from megatron_patches.balancing.router_counter import Phase
from megatron_patches.errors import UserError
from megatron_patches.integrations.module_hooks import Hook, is_a

DATA_PARALLEL = "nn.DataParallel copies the routers into threads, where they cannot be counted. Use DDP."


@dataclass
class Pass:
    """What the routers saw in one forward pass, or in several."""

    sums: list[RouterSums]
    training: bool = True
    began: float = field(default_factory=time.perf_counter)
    #: The accumulation of gradients that it is a part of.
    committed_to: object = None

    def add(self, other: "Pass") -> None:
        self.began = min(self.began, other.began)
        for ours, theirs in zip(self.sums, other.sums, strict=True):
            ours.add(theirs)

    def tally_loss(self, total: Tensor, tokens: Tensor) -> None:
        """`total` is the loss summed over `tokens` tokens. One that is not finite is left out."""
        for sums in self.sums[:1]:
            sums.tally("loss_sum", to_integers(total.double()))
            sums.tally("loss_tokens", tokens * total.isfinite())


@dataclass
class Call:
    """A call, still in progress, of a module that is or holds a router."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: None if this call can get no gradient, or repeats one that was counted.
    staged: Pass | None
    #: For what an adapter derives from the arguments.
    cache: dict[str, Any] = field(default_factory=dict)

    @property
    def is_model(self) -> bool:
        return is_a(self.module, "PreTrainedModel", "LanguageModule")

    def argument(self, name: str) -> Any:
        given = dict(zip(_parameter_names(type(self.module)), self.args, strict=False))  # type: ignore[arg-type]
        return self.kwargs.get(name, given.get(name))


class ForwardPasses:
    """A pass is a call of a whole model, or else the outermost call, as when a script calls layers itself."""

    def __init__(
        self,
        counters: Sequence[RouterCounter],
        phase: Phase,
        note_loss: Callable[[Call, Any], None],
        before_forward: Callable[[], None],
        before_backward: Callable[[], None],
    ) -> None:
        self.counters, self.phase = counters, phase
        self.note_loss, self.before_forward, self.before_backward = note_loss, before_forward, before_backward
        #: Outermost first.
        self.calls: list[Call] = []
        self.has_committed = False
        self._modules: set[nn.Module] = set()
        self._routers: set[nn.Module] = set()
        #: Those last called from outside and without gradients, as a reentrant checkpoint first does.
        self._awaiting_gradients: set[nn.Module] = set()
        self.discard()

    def watch(self, chunks: Sequence[nn.Module], routers: Sequence[nn.Module], hooks: ExitStack) -> None:
        """Call this after the counters have hooked their routers, so that a pass closes after they count."""
        self._routers = set(routers)
        self._modules = {*chunks, *(module for chunk in chunks for module in _holders(chunk, self._routers))}
        enter, leave = Hook(self._enter), Hook(self._leave)
        for module in self._modules:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))

    @property
    def is_empty(self) -> bool:
        return not self._committed

    def discard(self) -> None:
        """Forget the committed passes: their gradients are gone."""
        #: By whether they ran in training mode.
        self._committed: dict[bool, Pass] = {}

    def take(self) -> Pass:
        """The step's passes as one. Those in evaluation mode count only if the loop has no others."""
        committed = self._committed
        self.discard()
        return committed.get(True) or committed.get(False) or self._new_pass()

    def _new_pass(self, training: bool = True) -> Pass:
        return Pass([RouterSums() for _ in self.counters], training)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module not in self._modules:
            raise UserError(DATA_PARALLEL)
        if module in (modules := [call.module for call in self.calls]):
            del self.calls[modules.index(module) :]  # an interrupt has left these behind
        outer = self.calls[-1].staged if self.calls else None
        call = Call(module, args, kwargs, outer)
        opens = call.is_model or not self.calls
        if in_backward():
            opens = call.is_model or (opens and module in self._awaiting_gradients)
        elif not self.calls and not torch.is_grad_enabled():
            self._awaiting_gradients.add(module)
        else:
            self._awaiting_gradients.discard(module)
        if not self.calls and not in_backward():
            self.before_forward()
        if opens:
            training = module.training or bool(outer and outer.training)
            call.staged = self._new_pass(training) if torch.is_grad_enabled() else None
        if opens or not self.calls:
            self._count_into(call.staged)
        self.calls.append(call)

    def _leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not self.calls or self.calls[-1].module is not module:  # an earlier hook has raised
            return
        call = self.calls.pop()
        staged, outer = call.staged, self.calls[-1].staged if self.calls else None
        if staged is not outer:
            self._count_into(outer)
        if staged is None or (staged is outer and module not in self._routers):
            return
        if staged is not outer:
            self.note_loss(call, output)
        results = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
        for tensor in results:
            tensor.register_hook(functools.partial(self._commit, staged))
        if not results and outer is not None and staged is not outer:  # frozen, under a head that learns
            outer.add(staged)

    def _count_into(self, staged: Pass | None) -> None:
        self.phase.staging = staged is not None
        for counter, sums in zip(self.counters, (staged or self._new_pass()).sums, strict=True):
            counter.sums = sums

    @torch.compiler.disable
    def _commit(self, staged: Pass, gradient: Tensor) -> None:
        if staged.committed_to is self._committed:
            return
        self.before_backward()
        self.has_committed, staged.committed_to = True, self._committed
        self._committed.setdefault(staged.training, self._new_pass()).add(staged)


def tensors_in(output: Any) -> Iterator[Tensor]:
    """Those in nested tuples, lists, mappings and dataclasses."""
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(part)
    elif hasattr(output, "__dataclass_fields__"):
        yield from tensors_in([getattr(output, name, None) for name in output.__dataclass_fields__])


def _holders(module: nn.Module, routers: set[nn.Module]) -> list[nn.Module]:
    """The routers within `module`, and every module on the way to one."""
    within = [holder for child in module.children() for holder in _holders(child, routers)]
    return [module, *within] if within or module in routers else []


@functools.cache
def _parameter_names(kind: type[nn.Module]) -> list[str]:
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
