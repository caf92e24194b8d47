"""The paper's rules in float64, written from its equations. They share no code with the package."""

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
