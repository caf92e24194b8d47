"""Which of Megatron's settings define a run, and which may change when it resumes."""

import re
from argparse import Namespace
from enum import Enum
from typing import Any

from megatron_patches.config import Config
from megatron_patches.megatron_args.balancer_flags import ROUTER_FLAGS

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


def public_arguments(args: Namespace) -> dict[str, Any]:
    """Megatron's arguments as JSON values, without any that a script added for a credential."""
    return {name: _plain(value) for name, value in sorted(vars(args).items()) if not _SECRET.search(name)}


def run_identity(config: Config, args: Namespace, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that must stay the same when a run resumes, and the layout, which may change."""
    balancer = config.to_tree()["balancer"]
    settings = {"balancer": balancer.pop("name"), "architecture": config.architecture, "data": data}
    settings |= {f"balancer.{name}": value for name, value in balancer.items()}
    for name, value in public_arguments(args).items():
        operational = _OPERATIONAL.search(name) and not _TRAINING.match(name)
        if value is not None and not operational and name not in ROUTER_FLAGS:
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
