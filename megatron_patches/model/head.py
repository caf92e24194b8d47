"""A GPT model whose LM and MTP heads are fused with their loss."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_observation import is_observing_tensor
from torch import Tensor

from megatron_patches.kernels.loss import linear_cross_entropy


class FusedLossModel(GPTModel):
    """A GPT model that applies its head inside the loss.

    Megatron calls the output layer and then the loss, for MTP too, with no hook around both.

    So while a loss is wanted the output layer passes its input on, and the loss applies the weight.
    The layer is still called, because that is what waits for an overlapped parameter gather.
    """

    def __init__(self, fused_loss: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fused_loss = fused_loss and self.post_process
        self._fusing = False
        if self.fused_loss:
            self._logits, self.output_layer.forward = self.output_layer.forward, self._logits_or_input
        if self.fused_loss and self.share_embeddings_and_output_weights and hasattr(self, "embedding"):
            # The lookup's gradient comes through autograd, and must be added although the head's already
            # is. Megatron sets this only without pipeline stages, but MTP looks words up on the last.
            self.shared_embedding_or_output_weight().zero_out_wgrad = True

    def _logits_or_input(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._fusing:
            return self._logits(hidden, *args, **kwargs)
        # Every tensor-parallel rank needs all tokens. Both functions sum the gradient over the ranks.
        if self.output_layer.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.tp_group), None
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.tp_group), None

    def _postprocess(self, hidden_states: Tensor, **kwargs: Any) -> Any:
        labels, mask = kwargs["labels"], kwargs.get("loss_mask")
        wants_logits = kwargs.get("output_processor") or any(
            map(is_observing_tensor, ("output_logits", "mtp_logits"))
        )
        if not self.fused_loss or labels is None or wants_logits:
            return super()._postprocess(hidden_states, **kwargs)
        # The loss is not told the mask, so the labels carry it: they count from 1, and 0 is left out,
        # which is also what Megatron fills in when it shifts them for MTP.
        kwargs["labels"] = labels + 1 if mask is None else (labels + 1) * (mask != 0)
        self._fusing = True
        try:
            return super()._postprocess(hidden_states, **kwargs)
        finally:
            self._fusing = False

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor, return_argmax: bool = False) -> Any:
        """Each token's loss.

        Labels are [batch, time] and logits [time, batch, ...]. Only the MTP heads ask for the argmax.
        """
        if not self._fusing:
            return super().compute_language_model_loss(labels, logits, return_argmax)
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        targets_T = torch.sub(labels.T, 1, out=labels.new_empty(labels.T.shape)).flatten()
        fused = getattr(self.config, "fused_kernels", False)
        losses, predictions = linear_cross_entropy(
            logits.flatten(0, 1), weight, targets_T, not return_argmax, self.tp_group, fused
        )
        losses = losses.view(logits.shape[:2]).T.contiguous()
        return (losses, predictions.view(logits.shape[:2]) + 1) if return_argmax else losses
