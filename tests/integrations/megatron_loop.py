"""A training loop over megatron.core alone, as Megatron-Bridge or ms-swift have one. It runs on 0.16 to 0.21.

`torchrun --nproc-per-node 2 -m tests.integrations.megatron_loop FOLDER LAYOUT...` leaves each rank's results.
"""

import collections
import functools
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_patches import attach
from megatron_patches.compat import adam, no_gpu, no_te
from megatron_patches.errors import UserError
from megatron_patches.model.norm import RMSNorm

EXPERTS, TOPK, LENGTH, VOCABULARY, MICRO_BATCHES, STEPS, SAVED, SKIPPED = 8, 2, 8, 32, 2, 4, 2, 3
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
MOE_RECOMPUTE = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
LAYOUTS = {
    "ep": {"expert_model_parallel_size": 2, "mtp_num_layers": 1, **MOE_RECOMPUTE},
    "tp": {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1, "sequence_parallel": True},
    "pp": {"pipeline_model_parallel_size": 2, "moe_layer_freq": [0, 0, 1, 1], "num_layers": 4}
    | FULL_RECOMPUTE,
    "vp": {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2, "num_layers": 4}
    | {"moe_expert_capacity_factor": 0.5},
    "dp": {"bf16": True, "params_dtype": torch.bfloat16},
    "softmax": {"moe_router_score_function": "softmax", "moe_router_enable_expert_bias": False}
    | {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 1e-4}
    | {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 2.0},
}
LOADING_FIRST = ("tp", "softmax")


def adapt_to_the_cpu():
    for library in ("transformer_engine", "apex", "amp_C", "fla"):
        sys.modules.setdefault(library, None)
    no_gpu.run_core_without_gpu()
    from megatron.core.transformer import multi_token_prediction
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 forgets it without Transformer Engine
    no_te.replace_rms_norm(RMSNorm)
    adam.give_torch_adam_a_first_state()
    adam.load_the_state_of_either_adam(torch.optim.Adam)
    if hasattr(multi_token_prediction, "is_inference_column_parallel_linear"):
        no_te.allow_mtp_without_te()


def build(layout, seed, **changes):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    settings = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "ffn_hidden_size": 16}
    settings |= {"num_moe_experts": EXPERTS, "moe_router_topk": TOPK, "moe_token_dispatcher_type": "alltoall"}
    settings |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    settings |= {"moe_router_load_balancing_type": "none", "moe_router_bias_update_rate": 0.1}
    settings |= {"normalization": "RMSNorm", "add_bias_linear": False, "init_method_std": 0.3}
    settings |= {"hidden_dropout": 0, "attention_dropout": 0, "use_cpu_initialization": True}
    config = TransformerConfig(pipeline_dtype=torch.float32, **settings | LAYOUTS[layout] | changes)
    config.finalize_model_grads_func = finalize_model_grads
    sizes = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor")
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(
            **{f"{kind}_parallel_size": getattr(config, f"{kind}_parallel_size") for kind in sizes}
        )
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    chunks, sharded = [], layout in ("ep", "pp")
    for stage in range(2) if layout == "vp" else [None]:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=stage)
        spec.layer_norm = RMSNorm  # the stock one refuses sequence parallelism
        mtp = config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
        model = GPTModel(
            *(config, spec, VOCABULARY, LENGTH),
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            position_embedding_type="rope",
            mtp_block_spec=mtp,
            vp_stage=stage,
        )
        model = Float16Module(config, model) if config.bf16 else model
        wrapping = DistributedDataParallelConfig(use_distributed_optimizer=sharded)
        chunks.append(DistributedDataParallel(config, wrapping, model))
    choices = OptimizerConfig(lr=1e-2, bf16=config.bf16, use_distributed_optimizer=sharded)
    return chunks, get_megatron_optimizer(choices, chunks)


class Job:
    """Notes what each router dispatches in the counted passes; under a capacity, what it would have."""

    def __init__(self, layout, seed):
        self.chunks, self.optimizer = build(layout, seed)
        self.has_pads = layout in ("pp", "vp")
        self.counts, self.losses, self.step = (
            collections.defaultdict(int),
            collections.defaultdict(list),
            None,
        )
        self.routers = {
            (True, 1) if "mtp" in name else (False, router.layer_number): router
            for chunk in self.chunks
            for name, router in chunk.named_modules()
            if name.endswith(".router")
        }
        for place, router in self.routers.items():
            router.routing = functools.partial(self._note, place, router.routing)

    def _note(self, place, routing, logits, *args, **kwargs):
        probabilities, chosen = routing(logits, *args, **kwargs)
        if self.step is not None:
            router, asked = self.routers[place], chosen
            if router.config.moe_expert_capacity_factor:
                keys = logits.detach().sigmoid().view(-1, EXPERTS) + router.expert_bias
                asked = keys >= keys.topk(TOPK).values[:, -1:]
            if router.score_function == "softmax" and router.expert_bias is not None:
                keys = logits.detach().view(-1, EXPERTS) / 4 + router.expert_bias
                assert torch.equal(chosen, keys >= keys.topk(TOPK).values[:, -1:])
            self.counts[self.step, place] += asked[self.real].sum(0).numpy()
        return probabilities, chosen

    def passes(self, step, counted, forward_only=False):
        from megatron.core import parallel_state
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def forward(seeds, model):
            chance = torch.Generator().manual_seed(next(seeds) + 10 * parallel_state.get_data_parallel_rank())
            tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=chance)
            mask = (torch.rand(2, LENGTH, generator=chance) < 0.7).float()
            hidden = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
            self.step = step if counted else None
            self.real = mask.T.flatten() > 0 if self.has_pads else slice(None)
            masks = {"loss_mask": mask, "padding_mask": mask == 0 if self.has_pads else None}
            output = model(tokens, torch.arange(LENGTH).expand(2, -1), hidden, labels=tokens.roll(1), **masks)
            self.step = None

            def loss(losses):
                self.losses[step] += losses[mask > 0].tolist() * counted
                return (losses * mask).sum() / mask.sum(), {}

            return output, loss

        for chunk in self.chunks:
            chunk.train(not forward_only)
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        seeds = [iter(range(100 * step + 50 * (not counted), 10**6)) for _ in self.chunks]
        with torch.set_grad_enabled(not forward_only):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=seeds,
                model=self.chunks,
                num_microbatches=MICRO_BATCHES,
                seq_length=LENGTH,
                micro_batch_size=2,
                forward_only=forward_only,
            )

    def train(self, steps):
        """Each step follows a validation, and an attempt that is thrown away as by the rerun machine."""
        for step in steps:
            self.passes(step, counted=False, forward_only=True)
            self.passes(step, counted=False)
            self.passes(step, counted=True)
            if step == SKIPPED:  # as its gradient scaler reports an overflow
                self.optimizer.prepare_grads = lambda: True
            assert self.optimizer.step()[0] == (step != SKIPPED)
            vars(self.optimizer).pop("prepare_grads", None)

    def sharded_state(self, is_loading):
        from megatron.core import parallel_state

        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
        state = {
            f"model{i}": chunk.sharded_state_dict(metadata=metadata) for i, chunk in enumerate(self.chunks)
        }
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}

    def save(self, path):
        from megatron.core import dist_checkpointing

        path.mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self.sharded_state(False), str(path))

    def load(self, path):
        from megatron.core import dist_checkpointing

        state = dist_checkpointing.load(self.sharded_state(True), str(path))
        for i, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{i}"], strict=False)
        with torch.no_grad():
            self.optimizer.load_state_dict(state["optimizer"])


def stop_and_resume(folder, layout):
    """Some layouts load before they attach, and the others after."""
    first = Job(layout, seed=1)
    own_losses = None
    if layout == "softmax":
        (stock := Job(layout, seed=1)).passes(1, counted=True)
        own_losses = stock.losses[1]
    attach(first.chunks, first.optimizer, "id", folder / layout, loads_every=1, signals_every=2)
    first.train(range(1, SAVED + 1))
    assert own_losses in (None, first.losses[1])
    first.save(saved := folder / f"{layout}-saved")
    second = Job(layout, seed=2)
    if layout in LOADING_FIRST:
        second.load(saved)
    model = second.chunks if layout == "vp" else second.chunks[0]
    attach(model, second.optimizer, "id", folder / layout, loads_every=1, signals_every=2)
    if layout not in LOADING_FIRST:
        second.load(saved)
    second.train(range(SAVED + 1, STEPS + 1))
    biases = {place: router.expert_bias.numpy() for place, router in second.routers.items()}
    return dict(first.counts | second.counts), dict(first.losses | second.losses), biases


def main(folder, layouts):
    adapt_to_the_cpu()
    from megatron.core import __version__, parallel_state

    dist.init_process_group("gloo")
    results = {"version": __version__}
    for layout in layouts:
        parallel_state.destroy_model_parallel()
        results[layout] = stop_and_resume(folder, layout)
    try:
        sigmoid = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": False}
        attach(*build(layout, 0, **sigmoid), "id", folder / "refused")
    except UserError as error:
        results["no bias"] = str(error)
    return results


if __name__ == "__main__":
    found = main(Path(sys.argv[1]), sys.argv[2:])
    Path(sys.argv[1], f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps(found))
