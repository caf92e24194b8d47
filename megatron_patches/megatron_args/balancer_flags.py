"""The Megatron flags that a balancer sets, and those under which it cannot work."""

from argparse import Namespace
from typing import Any

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import MicrobatchFeedback, ScoreHistogram
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import batches

#: A step's counts are stored as int32, and the quantile histogram is summed as int32.
MAX_TOKENS_A_STEP = 2**31 - 1


def router_settings(balancer: Balancer) -> dict[str, Any]:
    """The values of Megatron's flags under which its routers do what the method says."""
    if balancer.score_function not in ("sigmoid", "softmax"):  # all that `export` and `inspect` know
        raise UserError(f"score_function '{balancer.score_function}' works only through attach. Use sigmoid.")
    is_softmax = balancer.score_function == "softmax"
    settings = {
        "moe_router_score_function": balancer.score_function,
        "moe_router_load_balancing_type": "aux_loss"
        if is_softmax or balancer.aux_loss_coefficient
        else "none",
        "moe_aux_loss_coeff": balancer.aux_loss_coefficient,
        "moe_router_enable_expert_bias": balancer.biased,
    }
    if not is_softmax:
        settings["moe_router_pre_softmax"] = False
    if isinstance(histogram := balancer.statistics(), ScoreHistogram):
        if balancer.aux_loss_coefficient:
            raise UserError("Megatron's quantile router takes no auxiliary loss.")
        settings |= {
            "moe_router_load_balancing_type": "quantile_balancing",
            "moe_router_enable_expert_bias": False,  # these routers have a bias without it, and refuse it
            "moe_router_quantile_balancing_estimation_scope": "global_batch",
            "moe_router_quantile_balancing_ema": 0.0,
            "moe_router_qb_num_bins": histogram.bins,
        }
    return settings


def refuse_unsupported(args: Namespace, balancer: Balancer) -> None:
    """Refuse options under which the counts or the saved state would be wrong."""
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
    if isinstance(balancer.statistics(), ScoreHistogram) and args.moe_router_num_groups:
        raise UserError("Megatron's quantile router has no group-limited routing; choose another balancer.")
    if isinstance(balancer.statistics(), MicrobatchFeedback):
        _refuse_for_feedback(args, balancer.name)
    if max(size for _, size in batches.schedule(vars(args))) * args.seq_length > MAX_TOKENS_A_STEP:
        raise UserError(f"A step has more than the limit of {MAX_TOKENS_A_STEP:,} tokens.")


def _refuse_for_feedback(args: Namespace, balancer: str) -> None:
    """Refuse options that hide micro-batches, or the updated weights, from `MicrobatchFeedback`."""
    names = ["overlap_moe_expert_parallel_comm", "use_megatron_fsdp", "use_torch_fsdp2"]
    found = [name for name in names if getattr(args, name, False)]
    if args.overlap_param_gather and args.optimizer not in ("adam", "sgd"):  # these shard by layer
        found.append(f"overlap_param_gather with optimizer {args.optimizer}")
    if args.overlap_param_gather and args.reuse_grad_buf_for_mxfp8_param_ag:
        found.append("overlap_param_gather with reuse_grad_buf_for_mxfp8_param_ag")
    if found:
        raise UserError(
            f"Balancer '{balancer}' does not support megatron.{found[0]}. Turn it off, or use id."
        )
