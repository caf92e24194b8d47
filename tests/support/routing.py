"""Note all that the routers see in a run, and hold it against the oracle of `adaptive`."""

import collections
import functools

import numpy as np
import torch

from tests.support import oracles
from tests.support.training import routers


class Tape:
    """By step and router: each micro-batch's input, bias and weights; under "probe", the look-ahead's."""

    step = None

    def on_train_start(self, context):
        self.routers, self.result = routers(context), collections.defaultdict(list)
        for row, router in enumerate(self.routers):
            router.register_forward_pre_hook(functools.partial(self.note, row))

    def on_train_step_start(self, context):
        self.step = context.train_state.iteration + 1

    def on_eval_start(self, context):
        self.step = None

    def on_train_end(self, context):
        for row, router in enumerate(self.routers):
            self.result["last", row] = weights(router)

    def note(self, row, router, inputs):
        if self.step and torch._C._current_graph_task_id() == -1:
            seen = (as_array(inputs[0]), as_array(router.expert_bias), weights(router))
            self.result[(self.step, row) if router.training else ("probe", self.step, row)].append(seen)


def as_array(tensor):
    return tensor.detach().double().cpu().numpy()


def weights(router):
    return as_array(router.weight), 0 if router.bias is None else as_array(router.bias)


def logits(weight_and_bias):
    return lambda x: x @ weight_and_bias[0].T + weight_and_bias[1]


def in_batch_order(tapes, key, part=slice(None)):
    """[sequence, batch, hidden]: micro-batch after micro-batch, and in each, rank after rank."""
    calls = zip(*(tape[key][part] for tape in tapes), strict=True)
    return np.concatenate([x for ranks in calls for x, *_ in ranks], axis=1)


def assert_adaptive_replays(run, tapes, topk, choose=None, threshold=0.2, rounding=1e-5):
    """`tapes` come from data-parallel ranks. Returns which steps have looked ahead."""
    rules = [oracles.Adaptive(tapes[0][1, row][0][1], topk, threshold) for row in range(len(run.is_mtp))]
    looked = []
    for step in run.steps.tolist():
        looked.append(any(rule.wants_a_look for rule in rules))
        for row, rule in enumerate(rules):
            x_SBH, (_, bias_E, old) = in_batch_order(tapes, (step, row)), tapes[0][step, row][0]
            assert {bias.tobytes() for tape in tapes for _, bias, _ in tape[step, row]} == {bias_E.tobytes()}
            keys_TE = oracles.sigmoid(logits(old)(x_SBH)).reshape(-1, len(bias_E)) + bias_E
            chosen = choose(keys_TE) if choose else np.argsort(keys_TE)[:, -topk:]
            counts_E = np.bincount(chosen.ravel(), minlength=len(bias_E))
            assert run.counts[step - 1, row].tolist() == counts_E.tolist()

            passes, scores = len(tapes[0]["probe", step, row]) // 2, None
            assert bool(passes) == looked[-1] == (run.look_ahead_seconds[step - 1] > 0)
            if passes:
                length, batch, _ = x_SBH.shape
                first = slice(min(batch, max(min(-(-batch // 16), 64), -(-512 // length))))
                before, after = (
                    in_batch_order(tapes, ("probe", step, row), part)[:, first]
                    for part in (slice(passes), slice(passes, None))
                )
                assert rounding is None or np.abs(before - x_SBH[:, first]).max() <= rounding
                new = tapes[0]["last", row] if step == run.steps[-1] else tapes[0][step + 1, row][0][2]
                scores = [
                    oracles.sigmoid(logits(weight)(x)).reshape(-1, len(bias_E))
                    for weight, x in ((old, before), (new, after))
                ]
            rule.step(counts_E, scores)
            np.testing.assert_allclose(run.bias[step - 1, row], rule.bias, atol=5e-6, rtol=0)
    return looked
