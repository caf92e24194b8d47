"""`attach`: balance and record a model that someone else's loop trains."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from megatron_patches.balancers import Balancer
from megatron_patches.balancing import Controller
from megatron_patches.errors import UserError
from megatron_patches.integrations.checks import ATTACHED, Setup, check_setup
from megatron_patches.integrations.forward_passes import ForwardPasses
from megatron_patches.integrations.saved_state import SavedState, StateSlot
from megatron_patches.loggers.script_log import ScriptLog


def attach(
    model: Any,
    optimizer: Any,
    balancer: str | dict[str, Any] | Balancer | None = None,
    run_dir: str | Path = "",
    *,
    wandb: str | dict[str, str] | bool | None = None,
    group: Any = None,
    **run: int,
) -> "Attachment":
    """Make each `optimizer.step()` update the model's routing biases, and record a step in `run_dir`.

    `model` is a transformers model, or Megatron's model or list of chunks. `balancer` is a name, a mapping
    as under `balancer:` in YAML, or a rule. Further keywords are those under `run:`. Curves go to the
    script's open wandb run, to one that `wandb` describes, or with `wandb=False` to none.

    All ranks of `group`, by default all, call this together. The optimizer's state carries the balancer's.
    """
    return Attachment(check_setup(model, optimizer, balancer, run_dir, wandb, group, run))


class Attachment:
    """A balancer at work on a model. The model's hooks keep it alive."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._slot = setup, StateSlot(setup.optimizer)
        #: The last step that was recorded, or resumed from.
        self.step = 0
        self._tokens = torch.zeros((), dtype=torch.int64, device=setup.device)
        self._log: ScriptLog | None = None
        #: Whether the log goes on from `step`. A load ends that.
        self._is_running = False
        #: The state that was loaded, and whether it is that of our rule.
        self._loaded, self._has_rule_state = "", False
        biases = [(bias, bias.data.clone()) for bias in setup.model.biases()]
        with ExitStack() as hooks:
            try:
                self._install(hooks)
            except BaseException:
                for bias, before in biases:
                    bias.data = before
                setup.model.remove_added_biases()
                raise
            self._hooks: ExitStack | None = hooks.pop_all()
        self._slot.put()

    def detach(self) -> None:
        """Take the hooks off and release the run folder. The optimizer keeps the state."""
        if self._hooks is not None:
            self._slot.put(self._encode())
            hooks, self._hooks = self._hooks, None
            hooks.close()

    def has_counts(self) -> bool:
        return not self._passes.is_empty

    def discard_counts(self) -> None:
        self._passes.discard()

    def before_step(self) -> None:
        """Refuse what would go wrong, while the weights have not moved."""
        self._before_forward()
        self._drop_lost_counts()
        if not self._is_running:
            self._start()

    @torch.no_grad()
    def after_step(self, skipped: bool, grad_norm: Any = None) -> None:
        """Update the biases from the counts of the step's gradients, and record the step."""
        controller, counted = self._controller, self._passes.take()
        for counter, sums in zip(controller.counters, counted.sums, strict=True):
            counter.sums = sums
            sums.tally("frozen", int(skipped))  # so that the ranks agree even if only this one skips
        sums_RX = controller.end_step()
        self.step += 1
        self._tokens += sums_RX[0, : controller.experts].sum() // controller.topk
        if self._log:
            seconds = time.perf_counter() - counted.began
            values = {"step": self.step, "skipped": skipped, "step_seconds": seconds}
            self._log.step(sums_RX, values, grad_norm=grad_norm)
            self._log.wait()
        self._begin_step()

    def _install(self, hooks: ExitStack) -> None:
        setup, model, ranks = self._setup, self._setup.model, self._setup.ranks
        if setup.config.balancer.biased:
            model.add_biases()
        counters = list(model.install(hooks, lambda: self._passes.calls))
        rule, shape = setup.config.balancer, (setup.experts, setup.topk)
        controller = self._controller = Controller(counters, rule, *shape, setup.device, ranks.group)
        self._passes = ForwardPasses(
            counters, controller.phase, model.note_loss, self._before_forward, self._drop_lost_counts
        )
        self._passes.watch(model.chunks, model.routers, hooks)
        setup.optimizer.install(hooks, self)
        self._slot.install(hooks, self._encode)
        hooks.callback(lambda: self._log.close() if self._log else None)
        for each in (*model.routers, setup.optimizer.optimizer):
            ATTACHED.add(each)
            hooks.callback(ATTACHED.discard, each)

        def claim_folder() -> tuple[str, str | None]:
            text = self._slot.loaded()
            if text is not None:
                self._restore(text)
            if setup.config.run.dir and (log := self._open_log()) and text is None:
                # torch.distributed.checkpoint drops our state if it loads the optimizer before `attach`.
                has_trained = setup.optimizer.steps_taken() is not None
                text = log.find_state(self._slot.fingerprint(controller.state.bias)) if has_trained else None
            return os.urandom(4).hex(), text

        self._run_id, text = ranks.together(claim_folder)[setup.writer]
        if text is not None:
            self._restore(text)
        self._begin_step()

    def _open_log(self) -> ScriptLog | None:
        setup = self._setup
        if self._log is None and setup.ranks.rank == setup.writer:
            config, name = setup.config, setup.model.name
            if not config.run.dir:
                config = config.in_folder(f"runs/{name}-{config.balancer.name}-{self._run_id}")
            self._log = ScriptLog(config, name, self._controller, setup.ranks.size, setup.shares_wandb)
        return self._log

    def _start(self) -> None:
        setup, controller = self._setup, self._controller

        def check() -> int:
            setup.model.check_rule(controller.balancer)
            if not self._passes.has_committed and setup.optimizer.has_gradients():
                raise setup.model.refusal("it has gradients from no forward pass that ran since attach.")
            return self.step

        if len(steps := set(setup.ranks.together(check))) > 1:
            raise UserError(f"The ranks resume from the steps {sorted(steps)}. Load the optimizer on each.")
        if not self._has_rule_state:  # weights may have been loaded since `attach`
            controller.state = controller.balancer.init(controller.gather_biases())

        def start_log() -> None:
            if log := self._open_log():
                log.resume(setup.model.expert_ranks, self._run_id, self.step, int(self._tokens), self._loaded)

        setup.ranks.together(start_log)
        self._is_running = True

    def _begin_step(self) -> None:
        config, step = self._setup.config, self.step + 1
        self._controller.begin_step(config.balancer_at(step), detailed=step % config.run.signals_every == 0)
        self._controller.phase.training = False  # routers count only within a pass that is being staged

    def _drop_lost_counts(self) -> None:
        if self._setup.optimizer.lost_gradients():
            self._passes.discard()

    def _before_forward(self) -> None:
        self._adopt_loaded_state()
        model, device = self._setup.model, self._setup.device
        for bias in model.biases():
            if bias.device != device or bias.dtype != torch.float32:
                raise model.refusal(
                    f"a bias has become {bias.dtype} on {bias.device}, and must stay float32 on {device}. "
                    "Attach after moving and wrapping the model, and do not cast its buffers."
                )
        if self._has_rule_state and not self._is_running:
            # A model's own checkpoint can round its biases, rename them or leave them out.
            self._controller.write_biases()

    def _adopt_loaded_state(self) -> None:
        if (text := self._slot.loaded()) is not None and text != self._state().encode():
            self._restore(text)
            self._begin_step()
        self._slot.put()

    def _restore(self, text: str) -> None:
        saved, controller = SavedState.decode(text), self._controller
        ours = controller.state._asdict()
        self._has_rule_state = saved.step > 0 and saved.balancer == controller.balancer.name
        names = ours if self._has_rule_state else ["bias"]
        if any(name not in saved.tensors or saved.tensors[name].shape != ours[name].shape for name in names):
            raise UserError("The optimizer's state holds the balancer of a model with other routers.")
        model = self._setup.model
        if model.routers and not model.biases() and saved.tensors["bias"].any():
            raise model.refusal("it was trained with a bias, and its routers have none. Use frozen.")
        # A model that was loaded before it had our bias has passed over the one in its checkpoint.
        if self._has_rule_state or (saved.step > 0 and model.given_a_bias):
            tensors = {name: saved.tensors[name].to(controller.device) for name in names}
            controller.state = controller.state._replace(**tensors)
            controller.write_biases()
        self._run_id, self.step, self._loaded, self._is_running = saved.run_id, saved.step, text, False
        self._tokens.fill_(saved.tokens)

    def _state(self) -> SavedState:
        rule, tensors = self._controller.balancer, self._controller.state._asdict()
        return SavedState(self._run_id, self.step, int(self._tokens), rule.name, tensors)

    def _encode(self) -> str:
        """The state for a checkpoint. No rank waits for another here: often only one saves."""
        self._adopt_loaded_state()
        if not self._is_running:
            return self._loaded or self._state().encode()
        text = self._state().encode()
        if self._log:
            self._log.keep_state(text, self._slot.fingerprint(self._controller.state.bias))
        return text
