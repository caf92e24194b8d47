"""`idbal train`, which also measures the limit of any causal bias. The study runs this file.

The limit is the MaxVio that a batch shows under a bias that was fitted, at the same weights, on a large
sample of other text. What is left there is the noise of the batch's own topics. The training is not changed.
"""

import collections
import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_patches.balancers.drift import measure_drift
from megatron_patches.config import load_config
from megatron_patches.formats import LIMIT
from megatron_patches.kernels.argmax import top_indices
from megatron_patches.kernels.scores import choice_scores
from megatron_patches.train import launch

#: So many times in a run, the last steps' batches are tested under a bias fitted on those before them.
TIMES, FITTED_BATCHES, TESTED_BATCHES = 8, 16, 4
ITERATIONS = 16


def fit_bias(batches: list[Tensor], bias_E: Tensor, topk: int) -> Tensor:
    """The bias that evens the loads over all batches of scores [T, E], from a start near it.

    Each expert halves its step when it overshoots: equal tokens change their expert all at once.
    """
    unit = measure_drift(batches[:1], batches[:1], bias_E[None], topk).unit
    step_E, before_E = 0.7 * unit.expand_as(bias_E), torch.zeros_like(bias_E)
    for _ in range(ITERATIONS):
        error_E = (1 - loads(batches, bias_E, topk)).clamp(min=-1)
        step_E = step_E.where(error_E * before_E >= 0, step_E / 2)
        bias_E, before_E = bias_E + step_E * error_E, error_E
    return bias_E


def loads(batches: list[Tensor], bias_E: Tensor, topk: int) -> Tensor:
    """[E]: each expert's load over the mean."""
    blocks = (block for scores_TE in batches for block in scores_TE.split(512))  # each stays in the cache
    chosen_TK = torch.cat([top_indices(block + bias_E, topk) for block in blocks])
    return chosen_TK.flatten().bincount(minlength=len(bias_E)) * (len(bias_E) / chosen_TK.numel())


class Limit:
    """Megatron's callback, for one rank. It writes the backbone's limits to limit.json, by step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._steps: collections.deque[list[Any]] = collections.deque(maxlen=FITTED_BATCHES + TESTED_BATCHES)

    def on_train_start(self, context: Any) -> None:
        from megatron.training import get_args

        from megatron_patches.integrations.megatron_routers import moe_layers

        (self.model,) = context.model
        self.model.register_forward_pre_hook(self._note, with_kwargs=True)
        self.routers = [layer.router for layer in moe_layers(self.model) if not layer.router.is_mtp_layer]
        self.interval = max(get_args().train_iters // TIMES, FITTED_BATCHES + TESTED_BATCHES)

    def on_train_step_start(self, context: Any) -> None:
        self._steps.append([])

    def on_train_step_end(self, context: Any) -> None:
        step = context.train_state.iteration + 1
        if step % self.interval == 0 and len(self._steps) == self._steps.maxlen:
            steps = LIMIT.read(self.folder)["steps"] if (self.folder / LIMIT.file).exists() else {}
            tested = map(str, range(step - TESTED_BATCHES + 1, step + 1))
            LIMIT.write(self.folder, {"steps": steps | dict(zip(tested, self._measure(), strict=True))})

    def _note(self, model: Any, args: Any, kwargs: Any) -> None:
        if model.training:
            self._steps[-1].append((args, kwargs))

    @torch.no_grad()
    def _measure(self) -> list[list[float]]:
        """For each tested batch, each router's MaxVio."""
        batches, limits = self._router_inputs(), []
        for router, inputs in zip(self.routers, zip(*batches, strict=True), strict=True):
            scores = [choice_scores(router.gating(x).flatten(0, -2), router.score_function) for x in inputs]
            bias_E = fit_bias(scores[:FITTED_BATCHES], router.expert_bias, router.topk)
            limits.append([loads([s_TE], bias_E, router.topk).max() - 1 for s_TE in scores[FITTED_BATCHES:]])
        return torch.tensor(limits).T.tolist()

    def _router_inputs(self) -> list[list[Tensor]]:
        """For each recent step, what each router gets from its batch at today's weights."""
        seen: dict[Any, list[Tensor]] = collections.defaultdict(list)
        hooks = [r.register_forward_pre_hook(lambda r, args: seen[r].append(args[0])) for r in self.routers]
        self.model.eval()
        batches = []
        for calls in self._steps:
            for args, kwargs in calls:
                self.model(*args, **kwargs)
            batches.append([torch.cat(seen.pop(router), dim=1) for router in self.routers])
        self.model.train()
        for hook in hooks:
            hook.remove()
        return batches


def _callbacks(folder: Path) -> list[Any]:
    from megatron.training.callbacks import Callback

    return [type("Limit", (Limit, Callback), {})(folder)]  # Megatron can only be imported once it is adapted


if __name__ == "__main__":
    config = load_config(sys.argv[1], sys.argv[2:])
    launch.train(config, functools.partial(_callbacks, Path(config.run.dir)))
