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
    values = values_TN.contiguous().numpy()
    flat, starts = values.reshape(-1), np.arange(0, values.size, values.shape[1])
    chosen_KT = np.empty((k, len(values)), np.int64)
    for rank in range(k):
        if rank:
            flat[starts + chosen_KT[rank - 1]] = -np.inf
        values.argmax(1, out=chosen_KT[rank])
    return torch.from_numpy(chosen_KT.T.copy())
