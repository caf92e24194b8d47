"""The forward step that Megatron's wheel leaves to the training script."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.utils import get_batch_on_this_cp_rank, get_batch_on_this_tp_rank, unwrap_model
from megatron.training import get_args, get_run_config
from megatron.training.losses import build_loss_func
from torch import Tensor

from megatron_patches.compat.document_bounds import find_documents, to_device
from megatron_patches.train.masked_dataset import every_rank_reads

_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "attention_mask")


def forward_step(data_iterator: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Any]:
    if every_rank_reads():
        batch = masked_batch(next(data_iterator))
    else:
        batch = next_batch(data_iterator, unwrap_model(model), model.training)
    losses = model(
        batch["tokens"],
        batch["position_ids"],
        batch["attention_mask"],
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
        padding_mask=batch.get("padding_mask"),
        packed_seq_params=batch.get("documents"),
    )
    return losses, partial(build_loss_func(get_run_config()), batch["loss_mask"], model=model)


def masked_batch(samples: dict[str, Tensor]) -> dict[str, Any]:
    """This rank's slice of a micro-batch that it has read itself, with its pads and its documents."""
    batch: dict[str, Any] = {key: samples.get(key) for key in (*_KEYS, "padding_mask")}
    batch["own"] = torch.arange(samples["tokens"].shape[1])[None]
    batch = get_batch_on_this_cp_rank(batch, dynamic_cp=False, cp_group=mpu.get_context_parallel_group())
    own_S = batch.pop("own")[0]
    batch = {key: None if tensor is None else to_device(tensor) for key, tensor in batch.items()}
    if "is_last" in samples:
        batch["documents"] = find_documents(samples["is_last"], own_S)
    return batch


def next_batch(data_iterator: Iterator[dict[str, Tensor]], chunk: Any, training: bool) -> dict[str, Any]:
    """This rank's slice of the next micro-batch. Stages in the middle of a pipeline read nothing."""
    args, batch = get_args(), dict.fromkeys(_KEYS)
    if not (chunk.pre_process or chunk.post_process or chunk.mtp_process):
        return batch
    if mpu.get_tensor_model_parallel_rank() == 0:
        batch |= {
            key: tensor.cuda(non_blocking=True) for key, tensor in next(data_iterator).items() if key in _KEYS
        }
    if args.tensor_model_parallel_size > 1:
        batch = get_batch_on_this_tp_rank(
            batch,
            has_cu_seqlens=False,
            dynamic_cp=False,
            create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
            broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
            broadcast_group=mpu.get_tensor_model_parallel_group(),
            cp_size=args.context_parallel_size,
            tp_rank=mpu.get_tensor_model_parallel_rank(),
            micro_batch_size=args.micro_batch_size if training else args.eval_micro_batch_size,
            seq_length=args.seq_length,
            mtp_on_this_rank=True,  # broadcast every field, whichever stage this is
        )
    return get_batch_on_this_cp_rank(batch, dynamic_cp=False, cp_group=mpu.get_context_parallel_group())
