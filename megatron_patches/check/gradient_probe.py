"""Record the shrunk model's second step, with its routing pinned."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training.callbacks import CallbackContext
from torch import Tensor

from megatron_patches.balancing.router_counter import in_backward
from megatron_patches.check.fast_path import OUTPUTS, Step
from megatron_patches.check.probe import Probe
from megatron_patches.integrations.megatron_routers import moe_layers
from megatron_patches.kernels.scores import choice_scores

#: Of this many random inputs, a token gets the first whose last chosen score leads the next by the margin.
CANDIDATES, MARGIN = 4, 1e-3
#: One step's biases are too small to show a router that misuses them.
BIAS_SPREAD = 0.02


class GradientProbe(Probe):
    def __init__(self, tell: Callable[[str], None], step: Step) -> None:
        super().__init__(tell)
        self.step = step
        self._outputs: list[Tensor] = []

    def on_train_step_start(self, context: CallbackContext) -> None:
        super().on_train_step_start(context)
        if context.train_state.iteration == 0:
            return
        for chunk in context.model:
            for layer in moe_layers(chunk):
                # `kernels: fused` joins a router's backward pass to the experts' only if they share an input.
                pinned = layer if layer.router.layer_number % 2 else layer.router
                pinned.register_forward_pre_hook(partial(pin_routing, layer.router))
                layer.register_forward_hook(self._note_output)
        config = get_model_config(context.model[0])
        finalize = config.finalize_model_grads_func

        def finalize_and_record(*args: Any, **kwargs: Any) -> None:
            finalize(*args, **kwargs)
            self._record(context.model)  # before the optimizer clips them

        config.finalize_model_grads_func = finalize_and_record

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.train_state.iteration == 0:
            _spread_biases(context.user_state["id_balancing"].controller)
            self.tell("saving")
            return
        loss = (context.loss_dict or {}).get("lm loss")
        self.step.loss = None if loss is None else float(loss)
        self.stop_after_this_step()

    def _note_output(self, layer: Any, args: Any, output: tuple[Tensor, ...]) -> None:
        if not in_backward():
            self._outputs.append(_on_host(output[0]))

    def _record(self, chunks: list[Any]) -> None:
        parts = defaultdict(list, {OUTPUTS: self._outputs} if self._outputs else {})
        for number, chunk in enumerate(chunks):
            _gather_shards(chunk)
            for name, weight in unwrap_model(chunk).named_parameters():
                if weight.requires_grad:
                    # Megatron has a weight for each expert, in their order; we stack them.
                    key = re.sub(r"\.experts\..*(fc[12])(\.weight\d*)?$", r".experts.\1", f"{number}.{name}")
                    parts[key].append(_on_host(weight.main_grad))
                    self.step.vectors |= {key} if weight.squeeze().dim() <= 1 else set()
        self.step.tensors = {key: torch.cat(tensors).numpy() for key, tensors in parts.items()}


def pin_routing(router: Any, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Have a router score seeded inputs, while the gradient still reaches the real inputs of `module`.

    Rounding flips near ties, and each flip moves a token's whole gradient to another expert.
    """
    real, seed = args[0], 1000 * dist.get_rank() + router.layer_number
    with torch.no_grad():
        shape = CANDIDATES, real.shape[:-1].numel(), real.shape[-1]
        inputs_CTH = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(real)
        scores_CTE = choice_scores(inputs_CTH.double() @ router.weight.double().T, router.score_function)
        if router.expert_bias is not None:
            scores_CTE += router.expert_bias
        best_CTK = scores_CTE.topk(router.topk + 1).values
        clear_T = (best_CTK[..., -2] - best_CTK[..., -1]).clamp(max=MARGIN).argmax(0)
        fixed = inputs_CTH.take_along_dim(clear_T[None, :, None], 0).view(real.shape)
    return (fixed + (real - real.detach()), *args[1:])


def _spread_biases(controller: Any) -> None:
    if controller.balancer.biased:
        bias_RE = controller.state.bias
        noise_RE = torch.randn(bias_RE.shape, generator=torch.Generator().manual_seed(0)).to(bias_RE)
        controller.state = controller.state._replace(bias=bias_RE + BIAS_SPREAD * noise_RE)
        controller.write_biases()


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().to("cpu", torch.float32, copy=True)


def _gather_shards(chunk: Any) -> None:
    """The distributed optimizer sums only each rank's shard, and the two models cut theirs differently."""
    for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
        if group.num_optimizer_shards is not None:
            ranks = group.intra_distributed_optimizer_instance_group
            for bucket in group.buckets:
                own = bucket.grad_data.view(ranks.size(), -1)[ranks.rank()].clone()
                dist.all_gather_into_tensor(bucket.grad_data, own, group=ranks)
