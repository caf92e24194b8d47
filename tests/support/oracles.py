"""The rules in float64, written from their equations. They share no code with the package."""

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from megatron_patches import load_run

BALANCERS = ("id", "sign", "quantile", "aux_loss", "frozen", "none")


def replay_id(counts_SRE, bias_RE=0.0, ki=6e-3, kd=6e-3):
    last_error, biases = 0.0, []
    for counts_RE in counts_SRE:
        mean_R1 = counts_RE.mean(-1, keepdims=True)
        error = (mean_R1 - counts_RE) / mean_R1
        change = error - last_error
        bias_RE = bias_RE + ki * error + kd * (last_error * change > 0) * change
        bias_RE, last_error = bias_RE - bias_RE.mean(-1, keepdims=True), error
        biases.append(bias_RE)
    return np.array(biases)


def replay_sign(counts_SRE, bias_RE=0.0, rate=1e-3):
    return bias_RE + rate * np.sign(counts_SRE.mean(-1, keepdims=True) - counts_SRE).cumsum(0)


def exact_quantile(scores_TE, bias_E, topk):
    """The centred bias at which each expert would have had the mean load."""
    cutoff_T1 = np.sort(scores_TE + bias_E)[:, [-topk - 1]]
    target_E = np.quantile(cutoff_T1 - scores_TE, topk / len(bias_E), axis=0, method="inverted_cdf")
    return target_E - target_E.mean()


def top_counts(scores_TE, topk):
    return np.bincount(np.argsort(scores_TE)[:, -topk:].ravel(), minlength=scores_TE.shape[1])


def checkpoint(folder, step):
    return folder / "checkpoints" / f"iter_{step:07d}"


def saved_tensors(directory, part=""):
    """Read by torch alone."""
    entries = dcp.FileSystemReader(directory).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if part in key and hasattr(entry, "size")
    }
    if tensors:
        dcp.load(tensors, checkpoint_id=directory, no_dist=True)
    return tensors


def assert_same_records(folder, other):
    """Every signal, load and validation result, bit for bit."""
    ours, theirs = load_run(folder), load_run(other)
    for table in ("records", "loads", "validation"):
        left, right = getattr(ours, table), getattr(theirs, table)
        assert len(left) == len(right), f"{table}: steps {left['step']} and {right['step']}"
        for name in set(left.dtype.names) - {"step_seconds", "look_ahead_seconds"}:
            np.testing.assert_array_equal(left[name], right[name], err_msg=f"{table}.{name}")


def assert_same_checkpoint(folder, other, step):
    """Weights, biases and balancer state. Flat optimizer buffers are left out: their padding is arbitrary."""
    ours, theirs = (saved_tensors(checkpoint(run, step)) for run in (folder, other))
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if "bucket_idx" not in key and not torch.equal(ours[key], theirs[key])] == []


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def soft_loads(keys_TE, unit):
    odds_TE = np.exp((keys_TE - keys_TE.max(1, keepdims=True)) / unit)
    return (odds_TE / odds_TE.sum(1, keepdims=True)).sum(0)


def drift(before_TE, after_TE, bias_E, topk):
    """The move and the unit of docs/adaptive.md."""
    ranked_TE = np.sort(before_TE + bias_E)[:, ::-1]
    unit = np.clip(topk * (ranked_TE[:, topk - 1] - ranked_TE[:, topk]).mean(), 1e-6, 0.1)
    target_E, move_E = soft_loads(before_TE + bias_E, unit), (before_TE - after_TE).mean(0)
    for _ in range(6):
        move_E += unit * np.log((target_E + 1e-3) / (soft_loads(after_TE + bias_E + move_E, unit) + 1e-3))
    return move_E, unit


class Adaptive:
    """One router under the rule of docs/adaptive.md."""

    def __init__(self, bias_E, topk, threshold=0.2):
        self.bias, self.topk, self.threshold = np.array(bias_E, float), topk, threshold
        self.trend, self.shift, self.rate = 0.0, np.zeros(len(bias_E)), 0.7
        self.unit, self.looked_at, self.looks = None, None, 0.0

    @property
    def wants_a_look(self):
        if self.unit is None:
            return True
        return (self.bias - self.looked_at).std() / self.unit >= self.threshold * 2 ** (self.looks / 50)

    def step(self, counts_E, scores=None):
        """`scores` are the probe's before and after the optimizer, in a step that looks."""
        self.trend, self.looks = 0.85 * self.trend, 0.999 * self.looks
        if scores:
            self.trend, self.unit = drift(*scores, self.bias, self.topk)
            self.looked_at, self.looks = self.bias, self.looks + 1
        shift = self.unit * np.maximum(1 - counts_E / counts_E.mean(), -4)
        shift -= shift.mean()
        agreement = shift @ self.shift / (np.linalg.norm(shift) * np.linalg.norm(self.shift) or 1)
        self.rate, self.shift = np.clip(self.rate * np.exp(agreement), 0.15, 1), shift
        move = self.trend + self.rate * shift
        self.bias = self.bias + move - move.mean()
