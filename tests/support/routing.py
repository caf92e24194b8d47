"""Note all that the routers see in a run, and hold it against the oracle of `adaptive`."""

import collections
import functools

import numpy as np
import torch

from tests.support import oracles
from tests.support.training import routers


class Tape:
    """For each step and router: its weights at the start, and each micro-batch's input and bias."""

    step = None

    def on_train_start(self, context):
        self.routers, self.result = routers(context), collections.defaultdict(list)
        for row, router in enumerate(self.routers):
            router.register_forward_hook(functools.partial(self.note, row))

    def on_train_step_start(self, context):
        self.step = context.train_state.iteration + 1

    def on_train_step_end(self, context):
        self.step = None

    def on_train_end(self, context):
        for row, router in enumerate(self.routers):
            self.result["last", row] = weights(router)

    def note(self, row, router, inputs, _):
        if self.step and torch._C._current_graph_task_id() == -1:
            seen = (as_array(inputs[0]), as_array(router.expert_bias), weights(router))
            self.result[self.step, row].append(seen)


def as_array(tensor):
    return tensor.detach().double().cpu().numpy()


def weights(router):
    return as_array(router.weight), 0 if router.bias is None else as_array(router.bias)


def logits(weight_and_bias):
    return lambda x: x @ weight_and_bias[0].T + weight_and_bias[1]


def assert_adaptive_replays(run, tapes, topk, choose=None, tolerance=2e-6):
    """`tapes` come from data-parallel ranks. The oracle starts from the calibrated bias."""
    for row in range(len(run.is_mtp)):
        oracle = oracles.Adaptive(tapes[0][1, row][0][1], topk)
        for step in run.steps.tolist():
            calls = list(zip(*(tape[step, row] for tape in tapes), strict=True))
            micro_batches = [np.concatenate([x for x, *_ in ranks], axis=1) for ranks in calls]
            after = tapes[0]["last", row] if step == run.steps[-1] else tapes[0][step + 1, row][0][2]
            used, counts = oracle.step(micro_batches, logits(calls[0][0][2]), logits(after), choose)
            for expected, ranks in zip(used, calls, strict=True):
                assert len({bias.tobytes() for _, bias, _ in ranks}) == 1
                np.testing.assert_allclose(ranks[0][1], expected, atol=tolerance, rtol=0)
            assert run.counts[step - 1, row].tolist() == counts.tolist()
            np.testing.assert_allclose(run.bias[step - 1, row], oracle.bias, atol=tolerance, rtol=0)
