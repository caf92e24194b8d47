"""Qwen3.8-Next's gated residual, on Megatron's residual-connection slots."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.jit import jit_fuser
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.residual_connection import ResidualConnection
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import ensure_params_ready, make_viewless_tensor
from torch import Tensor, nn

from megatron_patches.kernels import backend, gated_residual
from megatron_patches.kernels.gated_residual_cpu import CpuRead, CpuWrite
from megatron_patches.kernels.gated_residual_triton import TritonRead, TritonWrite
from megatron_patches.model.norm import norm_weight, replicated_parameter

STREAMS = 4
RANK_DIVISOR = 8

_compiled_read, _compiled_write = jit_fuser(gated_residual.read), jit_fuser(gated_residual.write)


def _read(streams_TSH: Tensor, norm: Tensor, *rest: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    x_TH, gates_TS = _compiled_read(streams_TSH, norm.view(STREAMS, -1), *rest)
    return x_TH, gates_TS, streams_TSH


def _kernels(config: TransformerConfig, x: Tensor) -> tuple[Any, Any]:
    """The read and the write, for a sublayer whose weights or output are like `x`."""
    if config.fused_kernels and backend.uses_triton(x):
        return TritonRead.apply, TritonWrite.apply
    if x.is_cpu and config.params_dtype == torch.float32:
        return CpuRead.apply, CpuWrite.apply
    return _read, _compiled_write


class StreamReader(nn.Module):
    """Mixes [..., STREAMS * hidden] into [..., hidden]. Without `writes` it replaces a final norm.

    With `writes` it also returns the streams and the gates, which the write takes.
    """

    def __init__(self, config: TransformerConfig, writes: bool = False, **_: Any) -> None:
        super().__init__()
        width, rank = STREAMS * config.hidden_size, config.hidden_size // RANK_DIVISOR
        self.config = config
        self.norm_weight = norm_weight(config, width)
        self.down_weight = replicated_parameter(config, rank, width)
        self.up_weight = replicated_parameter(config, width, rank)
        self.write_weight = replicated_parameter(config, STREAMS, width) if writes else None
        for weight in (self.down_weight, self.up_weight, self.write_weight):
            if weight is not None and config.perform_initialization:
                # Drawn from the CPU generator, which is the same on all tensor-parallel ranks.
                weight.data.copy_(config.init_method(torch.empty(weight.shape)))
        #: The streams that `write_and_read` has returned, and what it has read from them.
        self._ahead: tuple[Tensor | None, Any] = None, None

    def forward(self, streams: Tensor) -> Any:
        (written, results), self._ahead = self._ahead, (None, None)
        if streams is not written:
            read, _ = _kernels(self.config, self.down_weight)
            results = read(_by_stream(streams), *self._weights(), self.config.layernorm_epsilon)
        x, gates, passed = results
        x = x.unflatten(0, streams.shape[:-1])
        return x if gates is None else (x, passed.view_as(streams), gates)

    def write_and_read(self, streams: Tensor, output_TH: Tensor, gates_TS: Tensor) -> Tensor:
        """The previous sublayer's write. Its kernel also does the read, which `forward` then only returns."""
        weights, eps = self._weights(), self.config.layernorm_epsilon
        ensure_params_ready(weights)  # what this module's hook does under an overlapped parameter gather
        results = TritonRead.apply(_by_stream(streams), *weights, eps, output_TH, gates_TS)
        # Megatron would replace a view at the end of a layer.
        written = make_viewless_tensor(results[2].view_as(streams), results[2].requires_grad, keep_graph=True)
        self._ahead = written, results
        return written

    def _weights(self) -> tuple[Any, ...]:
        return self.norm_weight, self.down_weight, self.up_weight, self.write_weight


class GatedConnection(ResidualConnection):
    """One side of a sublayer: Megatron calls a `read` connection before it and a `write` one after."""

    def __init__(self, config: TransformerConfig, operation: str) -> None:
        super().__init__(STREAMS * config.hidden_size, config.hidden_size, operation=operation)
        self.config = config
        #: Under `kernels: fused`, `write_and_read` of the reader that follows this write.
        self.write_and_read: Callable[..., Tensor] | None = None
        if operation == "read":
            self.reader = StreamReader(config, writes=True)

    def _eager_read(self, hidden_states: Tensor, *, fp32_residual_connection: bool, **_: Any) -> Any:
        x, streams, gates = self.reader(hidden_states)
        return x, (streams.float() if fp32_residual_connection else streams, gates)

    def _eager_write(
        self, branch: Any, state: Any, *, dropout_probability: float, training: bool, **_: Any
    ) -> Tensor:
        (output, bias), (streams, gates) = branch, state
        output = F.dropout(output if bias is None else output + bias, dropout_probability, training)
        if self.write_and_read is not None and backend.uses_triton(output):
            return self.write_and_read(streams, output.flatten(0, -2), gates)
        _, write = _kernels(self.config, output)
        return write(_by_stream(streams), output.flatten(0, -2), gates).view_as(streams)


def _by_stream(streams: Tensor) -> Tensor:
    return streams.reshape(-1, STREAMS, streams.shape[-1] // STREAMS)


class GatedResidualLayer(TransformerLayer):
    """A transformer layer over [time, batch, STREAMS * hidden]. The reads take the place of its norms."""

    def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.residual_read_self_attn = GatedConnection(config, "read")
        self.residual_write_self_attn = GatedConnection(config, "write")
        self.residual_read_mlp = GatedConnection(config, "read")
        self.residual_write_mlp = GatedConnection(config, "write")
        if config.fused_kernels:
            self.residual_write_self_attn.write_and_read = self.residual_read_mlp.reader.write_and_read
            # Megatron turns gradients on for a write, and a read would then keep its tensors in evaluation.
            self.bias_dropout_add_exec_handler = contextlib.nullcontext


def join_layers(layers: Sequence[Any], config: TransformerConfig) -> None:
    """Under `kernels: fused`, give each layer's last write and the next one's first read one kernel.

    Not where Megatron recomputes or offloads whole layers: it then passes on other tensors.
    """
    if config.fused_kernels and config.recompute_granularity != "full" and not config.cpu_offloading:
        for layer, following in itertools.pairwise(layers):
            layer.residual_write_mlp.write_and_read = following.residual_read_self_attn.reader.write_and_read


class GatedResidualMTPLayer(MultiTokenPredictionLayer):
    """An MTP module that continues the backbone's streams and ends with a gated read of its own."""

    def __init__(self, config: TransformerConfig, submodules: Any, **kwargs: Any) -> None:
        super().__init__(config, submodules, **kwargs)
        self.hnorm = submodules.hnorm(
            config=config, hidden_size=STREAMS * config.hidden_size, eps=config.layernorm_epsilon
        )
        # Megatron's switch for multi-stream MTP: `forward` returns the streams, and the block calls
        # `_postprocess` for the head's input.
        self.mhc_enabled = True

    def _concat_embeddings(self, hidden_states: Tensor, decoder_input: Tensor) -> Tensor:
        """Each stream is projected together with the next token's embedding."""
        streams = self.hnorm(hidden_states).unflatten(-1, (STREAMS, -1))
        embedded = self.enorm(decoder_input)[:, :, None].expand_as(streams)
        streams, _ = self.eh_proj(torch.cat((embedded, streams), dim=-1).flatten(1, 2))
        streams = tensor_parallel.gather_from_tensor_model_parallel_region(streams, group=self.tp_group)
        if self.sequence_parallel:
            streams = tensor_parallel.scatter_to_sequence_parallel_region(streams, group=self.tp_group)
        return streams.reshape(hidden_states.shape)

    def _postprocess(self, hidden_states: Tensor) -> Tensor:
        return self.final_layernorm(hidden_states)
