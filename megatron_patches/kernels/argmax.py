"""The largest entries of each row. On a CPU, NumPy's vectorised `argmax` is six times as fast as torch's."""

import numpy as np
import torch
from torch import Tensor

#: Up to this K, repeating `argmax` beats torch's `topk`.
MOST_ROUNDS = 10


def argmax(values_TN: Tensor) -> Tensor:
    """[T]: the position of each fp32 row's largest value."""
    return torch.from_numpy(values_TN.numpy().argmax(1)) if values_TN.is_cpu else values_TN.argmax(1)


def top_indices(values_TN: Tensor, k: int) -> Tensor:
    """[T, K]: distinct positions of each fp32 row's largest values, which must exceed -inf. It overwrites."""
    if not values_TN.is_cpu or k > MOST_ROUNDS:
        return values_TN.topk(k).indices
    values, rows = values_TN.numpy(), np.arange(len(values_TN))
    chosen = np.empty((len(rows), k), np.int64)
    for rank in range(k):
        best = chosen[:, rank] = values.argmax(1)
        values[rows, best] = -np.inf
    return torch.from_numpy(chosen)
