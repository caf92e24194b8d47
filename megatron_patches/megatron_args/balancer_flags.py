"""The Megatron flags that a balancer sets, and those under which it cannot work."""

from argparse import Namespace
from pathlib import Path

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import LookAhead, ScoreHistogram
from megatron_patches.compat import sequence_loss, softmax_bias
from megatron_patches.config import Config
from megatron_patches.errors import UserError
from megatron_patches.megatron_args import batches, router_flags, saved_routing
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.router_flags import router_settings

#: A step's counts are stored as int32, and the quantile histogram is summed as int32.
MAX_TOKENS_A_STEP = 2**31 - 1


def for_training(config: Config, user: Flags, flags: Flags) -> Flags:
    """The router flags of a job of `idbal train`. `flags` are all its others."""
    saved = saved_routing.for_training(Path(config.run.dir), user, flags)
    settings = router_settings(config.balancer, user, saved)
    starts_trained = bool(saved or user.get("load") or user.get("pretrained_checkpoint"))
    router_flags.refuse_contradictions(config.balancer, user, settings, starts_trained)
    return settings | saved_routing.kept_precision(saved, user, flags)


def prepare_routers(args: Namespace, flags: Flags) -> None:
    """Apply the patches that the job's routers need, before its model's config is made from `args`."""
    if args.use_checkpoint_args:  # it has put the checkpoint's balancing in the place of ours
        for name in router_flags.INHERITED:
            if flags.get(name) is not None:
                setattr(args, name, flags[name])
    if args.moe_router_score_function == "softmax" and args.moe_router_enable_expert_bias:
        softmax_bias.allow_softmax_bias_in_config()
    if router_flags.SEQUENCE_LOSS in router_flags.losses(vars(args)):
        sequence_loss.divide_by_each_sequences_length()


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
        raise UserError(
            f"Balancer '{balancer.name}' has no group-limited routing (moe_router_num_groups); "
            "choose another balancer."
        )
    _refuse_impossible_choice(args)
    if isinstance(balancer.statistics(), LookAhead):
        _refuse_for_look_ahead(args, balancer.name)
    if max(size for _, size in batches.schedule(vars(args))) * args.seq_length > MAX_TOKENS_A_STEP:
        raise UserError(f"A step has more than the limit of {MAX_TOKENS_A_STEP:,} tokens.")


def _refuse_impossible_choice(args: Namespace) -> None:
    topk, groups, kept = args.moe_router_topk, args.moe_router_num_groups, args.moe_router_group_topk
    if groups and kept and kept < groups and kept > topk:
        raise UserError("moe_router_group_topk is above moe_router_topk, so Megatron would rank no group.")
    if groups and kept and kept * (args.num_experts // groups) < topk:
        raise UserError("moe_router_group_topk groups hold fewer experts than moe_router_topk.")
    if args.moe_router_score_function == "softmax" and topk == 1 and not args.moe_router_pre_softmax:
        raise UserError("Top-1 softmax needs moe_router_pre_softmax: without it every weight is 1.")


def _refuse_for_look_ahead(args: Namespace, balancer: str) -> None:
    """Refuse options that hide micro-batches, or the updated weights, from `LookAhead`."""
    names = ["overlap_moe_expert_parallel_comm", "use_megatron_fsdp", "use_torch_fsdp2"]
    names.append("fine_grained_activation_offloading")  # it plans by the first pass, which is ours
    found = [name for name in names if getattr(args, name, False)]
    if args.overlap_param_gather and args.reuse_grad_buf_for_mxfp8_param_ag:
        found.append("overlap_param_gather with reuse_grad_buf_for_mxfp8_param_ag")
    if found:
        raise UserError(
            f"Balancer '{balancer}' does not support megatron.{found[0]}. Turn it off, or use id."
        )
