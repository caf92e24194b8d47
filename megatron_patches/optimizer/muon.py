"""Megatron's Muon for weights that hold several matrices. Import it after `adapt_emerging_optimizers`."""

import functools
import inspect
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from emerging_optimizers.orthogonalized_optimizers.muon_utils import newton_schulz
from megatron.core.optimizer.emerging_optimizers import TensorParallelMuon
from torch import Tensor

from megatron_patches.megatron_args.muon import STATE_FORMAT
from megatron_patches.optimizer.splits import Blocks, Heads, Split

#: Newton-Schulz divides a matrix by its norm, or by this if that is larger.
EPSILON = 1e-14
# Megatron leaves the library at its own epsilon, which would damp a rarely used expert. The result does not
# depend on the input's scale otherwise, so scaling the input moves the epsilon.
_INPUT_SCALE = inspect.signature(newton_schulz).parameters["eps"].default / EPSILON


class SplitMuon(TensorParallelMuon):
    """Orthogonalises each head, gate, up projection and expert apart, in one batch for each shape.

    The rows of a fused projection that are gates or decays get AdamW's update. Megatron saves only state
    of a weight's own shape, so such a weight has AdamW's two moments for all of its rows.
    """

    def __init__(self, params: Any, config: Any, splits: dict[Tensor, Split], **options: Any) -> None:
        super().__init__(params, **options)
        self._betas, self._eps = (config.adam_beta1, config.adam_beta2), config.adam_eps
        self._model_splits = splits
        for group in self.param_groups:
            group |= {"format": STATE_FORMAT, "adam_steps": 0}

    @functools.cached_property
    def _splits(self) -> dict[Tensor, Split]:
        """By the tensor that is updated. Under bf16 that is a copy, which Megatron makes after `__init__`."""
        return {
            getattr(weight, "main_param", weight): _on_device(split, weight.device)
            for weight, split in self._model_splits.items()
        }

    def _init_group(self, group: dict[str, Any], skip_non_grad_params: bool = True) -> None:
        super()._init_group(group, skip_non_grad_params)
        for weight in group["params"]:
            split, state = self._splits[weight], self.state.get(weight)
            if state and "exp_avg" not in state and isinstance(split, Heads) and len(split.adam_rows):
                state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}

    def step(self, closure: None = None) -> None:
        for group in self.param_groups:  # the empty ones too: any rank's groups may be those that are saved
            group["adam_steps"] += 1
        super().step(closure)

    def orthogonalize(self, p: Tensor, grad: Tensor, **group: Any) -> Tensor:
        """The update of `p` for its momentum `grad`, before the learning rate."""
        split = self._splits[p]
        ranks = self.pg_collection.expt_tp if getattr(p, "expert_tp", False) else self.pg_collection.tp
        if isinstance(split, Blocks):
            matrices = grad.reshape(-1, grad.size(-2) // split.count, grad.size(-1))
            return self._orthogonalize_batch(matrices, ranks, split.sliced_dim).reshape(grad.shape)
        if split.is_gathered:
            grad, own = grad.new_empty(ranks.size() * len(grad), grad.size(1)), grad
            dist.all_gather_into_tensor(grad, own, group=ranks)
        update = torch.empty_like(grad)
        for rows in split.batches:
            update[rows] = self._orthogonalize_batch(grad[rows], ranks, split.sliced_dim)
        if split.is_gathered:
            update = update.chunk(ranks.size())[ranks.rank()]
        if len(split.adam_rows):
            update[split.adam_rows] = self._adam_update(p, split.adam_rows, group["adam_steps"])
        return update

    def _orthogonalize_batch(self, matrices: Tensor, ranks: Any, sliced_dim: int | None) -> Tensor:
        matrices = matrices * _INPUT_SCALE
        if sliced_dim is None or ranks.size() == 1 or self.tp_mode == "blockwise":
            return self.scaled_orthogonalize_fn(matrices, None, None, "duplicated")
        if self.tp_mode == "distributed":  # the library normalises a distributed batch as a whole
            orthogonalize = functools.partial(self.scaled_orthogonalize_fn, partition_dim=sliced_dim + 2)
            return torch.stack([orthogonalize(matrix, ranks) for matrix in matrices])
        return self.scaled_orthogonalize_fn(matrices, ranks, sliced_dim, "duplicated")

    def _adam_update(self, weight: Any, rows: Tensor, steps: int) -> Tensor:
        """Adam's direction for these rows. The weight decay is Muon's, which is AdamW's too."""
        state, gradient, (beta1, beta2) = self.state[weight], weight.grad[rows], self._betas
        state["exp_avg"][rows] = mean = state["exp_avg"][rows].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"][rows] = square = state["exp_avg_sq"][rows].lerp_(gradient.square(), 1 - beta2)
        return mean / (1 - beta1**steps) / ((square / (1 - beta2**steps)).sqrt() + self._eps)


def _on_device(split: Split, device: torch.device) -> Split:
    """Row numbers on the host would make every step wait for the GPU."""
    if isinstance(split, Blocks):
        return split
    batches = [rows.to(device) for rows in split.batches]
    return replace(split, batches=batches, adam_rows=split.adam_rows.to(device))
