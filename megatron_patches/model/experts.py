"""All local experts of a layer as two stacked weights, saved under Megatron's own checkpoint keys."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor, nn

from megatron_patches.kernels import backend
from megatron_patches.kernels.experts import routed_experts
from megatron_patches.kernels.experts_fused import fused_experts


class StackedExperts(MegatronModule):
    def __init__(
        self, num_local_experts: int, config: TransformerConfig, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.ep_group, self.tp_group, self.dp_group = (
            pg_collection.ep,
            pg_collection.expt_tp,
            pg_collection.expt_dp,
        )
        self.fused = getattr(config, "fused_kernels", False)
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size // self.tp_group.size()
        self.fc1 = self._weight((num_local_experts, 2 * width, hidden), 1, config.init_method)
        self.fc2 = self._weight((num_local_experts, hidden, width), 2, config.output_layer_init_method)

    def _weight(self, shape: tuple[int, ...], split_axis: int, init: Any) -> nn.Parameter:
        config = self.config
        weight = nn.Parameter(
            torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device())
        )
        tensor_parallel.set_tensor_model_parallel_attributes(weight, True, split_axis, 1)
        # Megatron's rule for whether experts share the dense weights' gradient reduction.
        same_ranks = self.ep_group.size() == 1 and self.tp_group.size() == config.tensor_model_parallel_size
        weight.allreduce = same_ranks  # type: ignore[attr-defined]
        if config.perform_initialization:
            tracker = tensor_parallel.get_cuda_rng_tracker()
            with tracker.fork(tensor_parallel.get_expert_parallel_rng_tracker_name()):
                init(weight.data.flatten(0, 1))
        return weight

    def forward(self, x: Tensor, routing: Tensor, weights: Tensor, **options: Any) -> Any:
        """With [T, K] expert indices and weights, each token's weighted sum. See `routed_experts`.

        Megatron's dispatchers call this too, with rows sorted by expert, the number of rows for each
        expert, and one weight a row.
        """
        mix = fused_experts if self.fused and backend.uses_triton(x) and len(x) else routed_experts
        if routing.dim() == 2:
            return mix(x, routing, weights, self.fc1, self.fc2, **options)
        experts = torch.repeat_interleave(routing.to(x.device), output_size=len(x))
        return mix(x, experts[:, None], weights[:, None], self.fc1, self.fc2), None

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        axis = len(sharded_offsets)
        rank, ranks = self.tp_group.rank(), self.tp_group.size()
        replica = (0, 0, self.dp_group.rank())

        def shard(key: str, data: Tensor, split: tuple[int, int, int], replica_id: Any) -> ShardedTensor:
            offsets = (*sharded_offsets, (axis, self.ep_group.rank(), self.ep_group.size()), split)
            return ShardedTensor.from_rank_offsets(
                key, data, *offsets, replica_id=replica_id, prepend_axis_num=axis
            )

        def gate_and_up(key: str, data: Tensor, replica_id: Any, flattened_range: Any) -> list[ShardedTensor]:
            halves = enumerate(data.detach().chunk(2, dim=1))
            return [
                shard(key, half, (axis + 1, i * ranks + rank, 2 * ranks), replica_id) for i, half in halves
            ]

        key1, key2 = (f"{prefix}experts.linear_fc{n}.weight" for n in (1, 2))
        if ranks == 1:
            fc1 = shard(key1, self.fc1, (axis + 1, 0, 1), replica)
        else:
            fc1 = ShardedTensorFactory(
                key1, self.fc1, gate_and_up, lambda halves: torch.cat(halves, 1), replica
            )
        return {f"{prefix}fc1": fc1, f"{prefix}fc2": shard(key2, self.fc2, (axis + 2, rank, ranks), replica)}
