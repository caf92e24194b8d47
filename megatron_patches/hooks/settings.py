"""What a balancer needs of Megatron's routers, and which of Megatron's settings define a run."""

import re
from argparse import Namespace
from enum import Enum
from typing import Any

from megatron_patches.balancers import AdaptiveBalancer, AuxLossBalancer, Balancer, QuantileBalancer
from megatron_patches.config import Config
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import batches

#: A step's counts are stored as int32, and the quantile histogram is summed as int32.
MAX_TOKENS_A_STEP = 2**31 - 1

# Settings that change how a run is executed, logged or saved, but not what it trains.
_OPERATIONAL = re.compile(
    r"parallel|_shards$|remat|world_size|^rank$|local_rank|pipeline|overlap|p2p|_comm|bucket|nccl|align_"
    r"|micro_batch|microbatch|recompute|fusion|fused|offload|cuda_graph|transformer_impl|backend|grouped_gemm"
    r"|dispatcher|persist|distributed|^dist_|gloo|stream_groups|timeout|flight_recorder|deterministic"
    r"|save|load|ckpt|checkpoint|finetune|opt_param_scheduler|^train_iters$|^train_samples$|iteration|^exit_"
    r"|log(?!it)|wandb|tensorboard|tensor_metrics|profil|straggler|otel|trace|manual_gc|memory|rerun|^check_"
    r"|eval_|validation|skip_train|error_injection|^ft_|fault_|inprocess|_workers$|_threads$|mmap|attention_mask_in"
    r"|_path$|_dir$|_file$|tokenizer_model|^_"
    r"|^ddp_|fsdp|sharding_strategy|_cp_(layout|mode|rank)|sharp|_mapping$|hybridep|deepep|wgrad_(compute|defer)"
    r"|^triton_|^inference_|^async_|^app_tag|^adlr_|^pin_|nvtx|record_shapes|barrier|spiky|_filename$|^dump_"
    r"|reshardable|verify_integrity|sync_interval|sniff|enable_ft|flash_att|jit_fuser|mtp_standalone|msc"
    r"|cpu_initialization|meta_device|symmetric|variable_seq_lengths|_chunks_for_|^replication"
)
# The settings that the pattern catches by accident.
_TRAINING = re.compile(
    r"^(iterations_to_skip|phase_transition_iterations|data_parallel_random_init|dataloader_type"
    r"|dataloader_inter_document_masking|moe_router_force_load_balancing|mhc_sinkhorn_iterations"
    r"|relative_attention_num_buckets|logits_load_loss_alpha|grpo_iterations|rl_default_.*)$"
)
_SECRET = re.compile(r"(api|access|secret|private|wandb)_?key|(^|_)(hf|auth|access|api)_token$|secret|passw")
_LAYOUT = (
    *("world_size", "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
    *("expert_model_parallel_size", "micro_batch_size", "recompute_granularity", "transformer_impl"),
    "train_iters",
)


def router_settings(balancer: Balancer) -> dict[str, Any]:
    """The values of Megatron's flags under which its routers do what the method says."""
    aux_loss, quantile = isinstance(balancer, AuxLossBalancer), isinstance(balancer, QuantileBalancer)
    settings = {
        "moe_router_score_function": "softmax" if aux_loss else "sigmoid",
        "moe_router_load_balancing_type": "aux_loss"
        if aux_loss
        else "quantile_balancing"
        if quantile
        else "none",
        "moe_aux_loss_coeff": getattr(balancer, "alpha", 0.0),
        # Quantile routers have a bias without this flag, and refuse it.
        "moe_router_enable_expert_bias": balancer.biased and not quantile,
    }
    if not aux_loss:
        settings["moe_router_pre_softmax"] = False
    if isinstance(balancer, QuantileBalancer):
        settings["moe_router_quantile_balancing_estimation_scope"] = "global_batch"
        settings["moe_router_quantile_balancing_ema"] = 0.0
        settings["moe_router_qb_num_bins"] = balancer.bins
    return settings


def refuse_unsupported(args: Namespace, balancer: Balancer) -> None:
    """Options under which the counts or the saved state would be wrong."""
    if not args.num_experts:
        raise UserError("There is nothing to balance: megatron.num_experts is not set.")
    if args.cuda_graph_impl != "none":
        raise UserError("CUDA graphs are not supported: a replayed router cannot be counted.")
    if (args.save or args.load or args.pretrained_checkpoint) and args.ckpt_format != "torch_dist":
        raise UserError(f"ckpt_format {args.ckpt_format} cannot hold the balancer's state; use torch_dist.")
    is_tied = not args.untie_embeddings_and_output_weights
    if args.save and is_tied and args.mtp_num_layers and args.pipeline_model_parallel_size > 1:
        raise UserError(
            "Megatron cannot save tied embeddings with an MTP module on several pipeline stages. "
            "Set megatron.untie_embeddings_and_output_weights=true, or leave out one of the other two."
        )
    if args.non_persistent_ckpt_type is not None:
        raise UserError("Non-persistent checkpoints are not supported; use save_retain_interval.")
    if args.inprocess_restart:
        raise UserError("In-process restart is not supported; let torchrun or Slurm restart the job.")
    if isinstance(balancer, QuantileBalancer) and args.moe_router_num_groups:
        raise UserError("Megatron's quantile router has no group-limited routing; choose another balancer.")
    if isinstance(balancer, AdaptiveBalancer):
        _refuse_for_adaptive(args)
    if max(size for _, size in batches.schedule(vars(args))) * args.seq_length > MAX_TOKENS_A_STEP:
        raise UserError(f"A step has more than the limit of {MAX_TOKENS_A_STEP:,} tokens.")


def _refuse_for_adaptive(args: Namespace) -> None:
    """It needs each micro-batch as one call of the model, and the weights right after their update."""
    names = ["overlap_moe_expert_parallel_comm", "use_megatron_fsdp", "use_torch_fsdp2"]
    found = [name for name in names if getattr(args, name, False)]
    if args.overlap_param_gather and args.optimizer not in ("adam", "sgd"):  # these shard by layer
        found.append(f"overlap_param_gather with optimizer {args.optimizer}")
    if args.overlap_param_gather and args.reuse_grad_buf_for_mxfp8_param_ag:
        found.append("overlap_param_gather with reuse_grad_buf_for_mxfp8_param_ag")
    if found:
        raise UserError(f"Balancer 'adaptive' does not support megatron.{found[0]}. Turn it off, or use id.")


def public_arguments(args: Namespace) -> dict[str, Any]:
    """Megatron's arguments as JSON values, without any that a script added for a credential."""
    return {name: _plain(value) for name, value in sorted(vars(args).items()) if not _SECRET.search(name)}


def run_identity(config: Config, args: Namespace, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that must stay the same when a run resumes, and the layout, which may change."""
    balancer = config.to_tree()["balancer"]
    settings = {"balancer": balancer.pop("name"), "architecture": config.architecture, "data": data}
    settings |= {f"balancer.{name}": value for name, value in balancer.items()}
    derived = router_settings(config.balancer).keys() | router_settings(QuantileBalancer()).keys()
    for name, value in public_arguments(args).items():
        operational = _OPERATIONAL.search(name) and not _TRAINING.match(name)
        if value is not None and not operational and name not in derived:
            settings[f"megatron.{name}"] = value
    layout = {"kernels": config.kernels} | {f"megatron.{name}": getattr(args, name) for name in _LAYOUT}
    return settings, layout


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, bool | int | float | str | None):
        return value
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
