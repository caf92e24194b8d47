"""pretrain_gpt.py with a padding mask on every stage: all but each sequence's first tokens are pads.

With CUT_MASK set, the script gives later stages only their own rank's part, as Megatron needs.
"""

import os
from functools import partial

import torch
from megatron.core import parallel_state as mpu
from megatron.training import get_run_config
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func

from tests.hooks import pretrain_gpt


def forward_step(batches, model):
    batch = {key: value.cuda() for key, value in next(batches).items()}
    tokens, positions = batch["tokens"], batch["position_ids"]
    pads = positions >= int(os.environ["REAL_TOKENS"])
    if os.environ.get("CUT_MASK") and not mpu.is_pipeline_first_stage():
        pads = torch.chunk(pads, 2, dim=1)[mpu.get_tensor_model_parallel_rank()]
    losses = model(tokens, positions, batch["attention_mask"], labels=batch["labels"], padding_mask=pads)
    return losses, partial(build_loss_func(get_run_config()), batch["loss_mask"], model=model)


pretrain_gpt.forward_step = forward_step
pretrain_gpt.build_gpt_datasets = partial(build_gpt_datasets, built_on_rank=lambda **_: True)
pretrain_gpt.main()
