"""What a parameter costs in memory and on disk, and the refusal of a model that cannot fit this machine."""

import os
from typing import NamedTuple

import torch

from megatron_patches.errors import UserError
from megatron_patches.hardware import Hardware
from megatron_patches.megatron_args import layout
from megatron_patches.megatron_args.flags import Flags
from megatron_patches.megatron_args.parallel import parallel_sizes

GIB = 1 << 30


class ParameterBytes(NamedTuple):
    weights: float
    gradients: float
    optimizer: float


def element_bytes(flags: Flags) -> int:
    return 2 if flags.get("bf16") or flags.get("fp16") else 4


def memory_bytes(flags: Flags, replicas: int) -> ParameterBytes:
    """For a parameter that `replicas` ranks hold, the bytes on each of them.

    Under Muon this is a lower bound: plan/muon.py adds AdamW's weights, and uneven shares.
    """
    weights = element_bytes(flags)
    summed_in_fp32 = flags.get("accumulate_allreduce_grads_in_fp32") or (
        flags.get("bf16") and not flags.get("grad_reduce_in_bf16") and _width(flags, "main_grads_dtype") == 4
    )
    gradients = 4 if summed_in_fp32 else weights
    optimizer: float = _moments(flags) + (_width(flags, "main_params_dtype") if weights == 2 else 0)
    if gradients == 2 and not flags.get("use_precision_aware_optimizer"):
        optimizer += 4  # its own copy of the gradient
    if flags.get("optimizer_cpu_offload"):
        optimizer *= 1 - flags.get("optimizer_offload_fraction", 1.0)
    if flags.get("use_torch_fsdp2") or flags.get("use_megatron_fsdp"):
        return ParameterBytes(weights / replicas, gradients / replicas, optimizer / replicas)
    sharers = replicas // (flags.get("num_distributed_optimizer_instances") or 1) or 1
    return ParameterBytes(
        weights, gradients, optimizer / sharers if flags.get("use_distributed_optimizer") else optimizer
    )


def checkpoint_bytes(flags: Flags) -> int:
    """The bytes that a checkpoint holds for each parameter."""
    weights = element_bytes(flags)
    if flags.get("no_save_optim"):
        return weights
    # The distributed optimizer saves its fp32 weights even when they are the model's own.
    return weights + _moments(flags) + (4 if weights == 2 or flags.get("use_distributed_optimizer") else 0)


def _moments(flags: Flags) -> int:
    if flags.get("optimizer") not in (None, "adam"):
        return 4
    return _width(flags, "exp_avg_dtype") + _width(flags, "exp_avg_sq_dtype")


def _width(flags: Flags, name: str) -> int:
    return {"fp8": 1, "fp16": 2, "bf16": 2}.get(flags.get(name) or "fp32", 4)


def device_memory(hardware: Hardware) -> int:
    """The bytes of this rank's GPU, or its share of the machine's memory."""
    if hardware.gpu:
        return int(torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", "0"))).total_memory)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def least_state(flags: Flags, ranks: int) -> float:
    """A lower bound on a rank's weights, gradients and optimizer state, without building the model.

    It counts the routed experts and the embedding. A layout that cannot work counts as a perfect split.
    """
    pattern = flags.get("moe_layer_freq") or 1
    layers = flags["num_layers"] if str(pattern) == "1" else 1
    width = flags.get("moe_ffn_hidden_size") or flags.get("ffn_hidden_size") or flags["hidden_size"]
    depth = flags.get("moe_latent_size") or flags["hidden_size"]
    experts = layers * flags["num_experts"] * (3 if flags.get("swiglu") else 2) * width * depth
    embedding = (flags.get("padded_vocab_size") or flags.get("vocab_size") or 0) * flags["hidden_size"]
    if layout.layout_problem(flags, ranks):
        return (experts + embedding) * sum(memory_bytes(flags, 1)) / ranks
    tp, pp, _, ep, etp = parallel_sizes(flags)
    return sum(
        count / shards * sum(memory_bytes(flags, ranks // shards))
        for count, shards in ((experts, ep * etp * pp), (embedding, tp * pp))
    )


def refuse_if_too_large(flags: Flags, hardware: Hardware, ranks: int) -> None:
    needed, available = least_state(hardware.defaults() | flags, ranks), device_memory(hardware)
    if needed > available and not flags.get("skip_train"):
        raise UserError(
            f"The model does not fit: its weights, gradients and optimizer state alone need at least "
            f"{needed / GIB:,.0f} GiB on each of {ranks} rank(s), and {hardware.gpu or 'this machine'} has "
            f"{available / GIB:,.0f} GiB for a rank. `idbal plan CONFIG --gpus N` finds a layout that fits; "
            "the preset tiny trains on a laptop."
        )
