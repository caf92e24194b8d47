"""The exchange of rows and the sliced loss, on gloo ranks."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist

from tests.kernels.across_ranks import RANKS, check_all
from tests.kernels.cases import close
from tests.support.ranks import on_ranks


def test_references():
    on_ranks(check_all, ranks=RANKS).ok()


def test_triton_kernels_in_the_interpreter():
    command, env = (
        [sys.executable, "-m", "tests.kernels.across_ranks"],
        os.environ | {"TRITON_INTERPRET": "1"},
    )
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def _heads_without_sequence_parallelism():
    from megatron_patches.compat import no_gpu

    no_gpu.run_core_without_gpu()
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    from megatron_patches.model.head import FusedLossModel

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(2)
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "tensor_model_parallel_size": 2}
    config, results = TransformerConfig(**sizes, hidden_dropout=0, attention_dropout=0), []
    for fused in (True, False):
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        torch.manual_seed(0)
        model = FusedLossModel(
            fused,
            config=config,
            transformer_layer_spec=get_gpt_layer_local_spec(),
            vocab_size=64,
            max_sequence_length=8,
            share_embeddings_and_output_weights=True,
        )
        tokens, labels = torch.randint(64, (2, 3, 8), generator=torch.Generator().manual_seed(1))
        losses = model(tokens, torch.arange(8).expand(3, 8), None, labels=labels)
        losses.mean().backward()
        results.append([losses, *(parameter.grad for parameter in model.parameters())])
    for ours, stock in zip(*results, strict=True):
        close(ours, stock.double(), torch.float32)


def test_the_loss_equals_megatrons_without_sequence_parallelism():
    """`idbal train` refuses this layout, as Megatron's MoE layer does, so the model is dense."""
    on_ranks(_heads_without_sequence_parallelism, ranks=2).ok()
