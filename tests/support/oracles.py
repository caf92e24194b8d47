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
        for name in set(left.dtype.names) - {"step_seconds"}:
            np.testing.assert_array_equal(left[name], right[name], err_msg=f"{table}.{name}")


def assert_same_checkpoint(folder, other, step):
    """Weights, biases and balancer state. Flat optimizer buffers are left out: their padding is arbitrary."""
    ours, theirs = (saved_tensors(checkpoint(run, step)) for run in (folder, other))
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if "bucket_idx" not in key and not torch.equal(ours[key], theirs[key])] == []


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


class Adaptive:
    """One router under the rule of docs/adaptive.md, token by token."""

    def __init__(self, bias_E, topk):
        self.bias, self.topk = np.array(bias_E, float), topk
        self.trend, self.shift, self.rate = 0.0, np.zeros(len(bias_E)), 0.7

    def step(self, micro_batches, logits_before, logits_after, choose=None):
        """Each micro-batch is [sequence, batch, hidden]. Returns the bias that each used, and the counts."""
        offset, used, counts, sampled, tops = np.zeros(len(self.bias)), [], [], [], []
        for x_SBH in micro_batches:
            used.append(self.bias + offset)
            keys_SBE = sigmoid(logits_before(x_SBH)) + used[-1]
            keys_TE = keys_SBE.reshape(-1, len(offset))
            chosen = choose(keys_TE) if choose else np.argsort(keys_TE)[:, -self.topk :]
            counts.append(np.bincount(chosen.ravel(), minlength=len(offset)))
            sampled += list(x_SBH[::-16].reshape(-1, x_SBH.shape[-1]))
            tops += list(np.sort(keys_SBE[::-16].reshape(-1, len(offset)))[:, ::-1])
            unit = min(0.1, self.topk * np.mean([top[self.topk - 1] - top[self.topk] for top in tops]))
            error = 1 - counts[-1] / counts[-1].mean()
            offset = offset + unit * np.maximum(1.5 / (len(micro_batches) + 1) * error, -4)
        total = np.sum(counts, axis=0)
        shift = np.mean(used, axis=0) - self.bias + unit * np.maximum(1 - total / total.mean(), -4)
        shift -= shift.mean()
        agreement = shift @ self.shift / (np.linalg.norm(shift) * np.linalg.norm(self.shift) or 1)
        self.rate, self.shift = np.clip(self.rate * np.exp(agreement), 0.15, 1), shift
        self.trend = (
            np.clip(0.9 * self.trend, -4 * unit, 4 * unit) + self.rate**2 / (2 * (2 - self.rate)) * shift
        )
        score = np.clip(np.mean([top[self.topk - 1] for top in tops]) - self.bias, 0, 1)
        mean_input = np.mean(sampled, axis=0)
        push = logits_after(mean_input) - logits_before(mean_input)
        move = self.rate * shift + self.trend - score * (1 - score) * push
        self.bias = self.bias + move - move.mean()
        return used, total
