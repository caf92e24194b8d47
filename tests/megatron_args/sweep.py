"""Train two steps under each of many settings, and tell what each did to the arithmetic.

One process patches and imports everything, and forks a child for each setting, which saves nothing.
"""

import ast
import functools
import os
import pickle
import random
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.corpus import EOD, STOCK, write_corpus
from tests.support.training import _train
from tests.training.nano import NANO

STEPS = 2
#: `stock` is Megatron's own model: its layers, router, dispatcher, experts and loss.
MODELS = {
    "qwen3.8-next": (),
    "qwen3-next": ("architecture=qwen3-next",),
    "stock": (*STOCK, "kernels=megatron"),
}
SMALL = ("seq_length=8", "global_batch_size=2", "num_experts=4", "moe_router_topk=2", "eval_iters=0")


class Outcome(NamedTuple):
    #: Each step's loss and gradient norm, and how far each parameter has moved; None if the job failed.
    numbers: np.ndarray | None
    output: str

    def differs_from(self, other, tolerance):
        ours, theirs = self.numbers, other.numbers
        return ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=tolerance, atol=0)


class _Numbers:
    def __init__(self, file):
        self.file, self.steps = file, []

    def on_train_start(self, context):
        self.before = [weight.detach().clone() for weight in context.model[0].parameters()]

    def on_train_step_end(self, context):
        self.steps += [float(context.loss_dict.get("lm loss", 0)), float(context.grad_norm or 0)]
        if len(self.steps) == 2 * STEPS:
            pairs = zip(context.model[0].parameters(), self.before, strict=True)
            moved = [float((after.detach().double() - before).norm()) for after, before in pairs]
            self.file.write_bytes(pickle.dumps(np.nan_to_num([*self.steps, *moved])))
            os._exit(0)


def trainer(scratch):
    """`train(model, *flags)`, cached. Call this in a process of the fork server."""
    from megatron_patches.hardware import choose_hardware
    from megatron_patches.megatron_args.flags import is_flag
    from megatron_patches.train.adapt import adapt_megatron

    adapt_megatron(choose_hardware("cpu"))
    import megatron_patches.train.session  # noqa: F401

    ast.parse = functools.cache(ast.parse)  # Megatron reads its help texts from its source, for each parser
    assert is_flag("lr") and np.median([1])  # what every child would otherwise build or import
    chance = random.Random(0)
    documents = [[*chance.choices(range(EOD - 1), k=chance.randint(2, 9)), EOD] for _ in range(100)]
    common = ["device=cpu", *write_corpus(Path(scratch, "tokens"), documents)]

    @functools.cache
    def train(model, *flags):
        folder = Path(scratch, str(train.cache_info().misses))
        log, file = folder.with_suffix(".txt"), folder.with_suffix(".pickle")
        if not (child := os.fork()):
            signal.alarm(120)
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
            os.dup2(1, 2)
            os.environ["MASTER_PORT"] = "0"
            words = [f"megatron.{flag}" for flag in (*SMALL, *flags)]
            try:
                _train(NANO, [f"run.dir={folder}", *common, *MODELS[model], *words], _Numbers(file))
            finally:
                sys.stdout.flush()
                os._exit(1)
        os.waitpid(child, 0)
        return Outcome(pickle.loads(file.read_bytes()) if file.exists() else None, log.read_text())

    return train
