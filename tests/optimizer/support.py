"""Muon runs through Megatron's loop, and what they are compared by."""

from pathlib import Path

import numpy as np

from tests.optimizer import reference

MUON = "megatron.optimizer=muon"
SHARDED, BF16 = "megatron.use_distributed_optimizer=true", "megatron.bf16=true"
OVERLAP = ("megatron.overlap_grad_reduce=true", "megatron.overlap_param_gather=true")
COMPACT = "megatron.layer_wise_param_layout=compact"
LATENT = str(Path(__file__).with_name("latent.yaml"))
STEADY = ("megatron.lr_decay_style=constant", "megatron.eval_iters=0", "megatron.train_iters=3")


def numpy(tensor):
    return tensor.detach().double().cpu().numpy()


class Steps:
    """One rank's fp32 weights before and after each step, its gradients, and the job's arguments.

    `shrink` multiplies the gradient of each layer's first expert.
    """

    def __init__(self, shrink=1.0):
        self.shrink = shrink

    def on_train_start(self, context):
        from megatron.training import get_args

        named, step = dict(context.model[0].named_parameters()), context.optimizer.step
        plain = {name: value for name, value in vars(get_args()).items() if isinstance(value, int | float)}
        self.result = weights, gradients, _ = [], [], plain

        def note_weights():
            masters = {name: getattr(weight, "main_param", weight) for name, weight in named.items()}
            weights.append({name: numpy(masters[name]).reshape(named[name].shape) for name in named})

        def noted_step():
            for name in (name for name in named if "experts.fc" in name):
                named[name].main_grad[0] *= self.shrink
            gradients.append({name: numpy(weight.main_grad) for name, weight in named.items()})
            outcome = step()
            note_weights()
            return outcome

        note_weights()
        context.optimizer.step = noted_step


def errors_by_kind(outcome, **changed):
    """For each kind of weight, the largest relative error of a step against the float64 recipe.

    Each expert counts alone. The recipe's values are the reference's own, not the job's.
    """
    weights, gradients, arguments = outcome.ok().results[0]
    errors = {}
    for step, change in enumerate(
        reference.changes(weights, gradients, arguments | reference.RECIPE | changed)
    ):
        for name, expected in change.items():
            kind, found = reference.kind_of(name), weights[step + 1][name] - weights[step][name]
            parts = len(expected) if kind.startswith("stacked") else 1
            wrong, size = (np.linalg.norm(x.reshape(parts, -1), axis=1) for x in (found - expected, expected))
            errors[kind] = max(errors.get(kind, 0), float((wrong / size.clip(1e-30)).max()))
    print(errors)
    return errors


def above(errors, tolerance):
    return {key: error for key, error in errors.items() if not error < tolerance}
