"""Steer one of the real model's jobs, and record its steps, times, memory and state."""

import resource
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
from megatron.core.utils import unwrap_model
from megatron.training import get_args, get_run_config
from megatron.training.callbacks import CallbackContext
from torch import Tensor

from megatron_patches.check.counts import bias_hash
from megatron_patches.check.probe import Probe
from megatron_patches.check.real_model import LAST_STEP, SAVED_STEP, Record, StepRecord
from megatron_patches.hardware import Hardware
from megatron_patches.megatron_args.param_memory import device_memory

#: Of a validation's batches; the first one compiles.
VALIDATION_BATCHES = 2


class RunProbe(Probe):
    def __init__(self, tell: Callable[[str], None], record: Record, resumes: bool) -> None:
        super().__init__(tell)
        self.record, self.resumes = record, resumes
        #: For each micro-batch of this step, its pads and a checksum of its tokens.
        self._fed: list[Tensor] = []
        self._beside_torch = 0

    def on_setup_start(self, context: CallbackContext) -> None:
        super().on_setup_start(context)
        self._on_gpu, self._began = torch.cuda.is_initialized(), time.perf_counter()

    def on_data_init_start(self, context: CallbackContext) -> None:
        super().on_data_init_start(context)
        self.record.setup = self._now() - self._began

    def on_train_start(self, context: CallbackContext) -> None:
        record, config, args = self.record, get_run_config(), get_args()
        record.saved_step = context.train_state.iteration + (0 if self.resumes else SAVED_STEP)
        self._last_step = record.saved_step + LAST_STEP - SAVED_STEP
        config.checkpoint.save_interval, config.train.exit_interval = record.saved_step, None
        validation = config.validation
        validation.eval_interval, validation.start_eval_at_iter = (
            None if self.resumes else self._last_step,
            None,
        )
        batches: Any = validation.eval_iters or 0  # a list, with several validation sets
        is_list = isinstance(batches, list)
        self._validation_batches = sum(batches) if is_list else batches
        cut = [min(count, VALIDATION_BATCHES) for count in (batches if is_list else [batches])]
        validation.eval_iters = cut if is_list else cut[0]

        self._balancing = context.user_state["id_balancing"]
        everyone: list[Any] = [None] * args.world_size
        dist.all_gather_object(everyone, [counter.place for counter in self._balancing.counters])
        self._places = sorted({place for places in everyone for place in places})
        repeats = args.mtp_num_layers if args.mtp_use_repeated_layer else 1
        record.passes = [repeats if place.is_mtp else 1 for place in self._places]
        record.is_exact = not (
            args.use_precision_aware_optimizer or args.fp8_param_gather or args.fp4_param_gather
        )
        if (
            unwrap_model(context.model[0]).pre_process
            and parallel_state.get_tensor_model_parallel_rank() == 0
        ):
            context.model[0].register_forward_pre_hook(self._note_tokens, with_kwargs=True)

    def on_train_step_start(self, context: CallbackContext) -> None:
        super().on_train_step_start(context)
        record, state = self.record, context.train_state
        if state.iteration == record.saved_step:
            if not self.resumes:
                record.save_wait = self._now() - record.steps[state.iteration].ended
            record.state = self._state(context)
        self._fed.clear()
        record.steps[state.iteration + 1] = StepRecord(
            began=self._now(),
            tokens=get_current_running_global_batch_size() * get_args().seq_length,
            operations=state.num_floating_point_operations_so_far,
        )

    def on_train_step_end(self, context: CallbackContext) -> None:
        number = context.train_state.iteration + 1
        step, loss = self.record.steps[number], (context.loss_dict or {}).get("lm loss")
        step.ended, step.skipped = self._now(), bool(context.skipped_iter)
        step.loss = None if loss is None else float(loss)
        step.grad_norm = None if step.skipped or context.grad_norm is None else float(context.grad_norm)
        if self._fed:
            step.pads, step.data = torch.stack(self._fed).sum(0).tolist()
        step.biases = self._bias_hashes()
        if self._on_gpu:
            free, total = torch.cuda.mem_get_info()
            self._beside_torch = max(self._beside_torch, total - free - torch.cuda.memory_reserved())
        if number == self.record.saved_step:
            self.tell("saving")
        elif number == self._last_step:
            self.tell("finishing the save")
            self.stop_after_this_step()

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self.record.save = time.perf_counter() - self.record.steps[self.record.saved_step].ended

    def on_eval_step_start(self, context: CallbackContext) -> None:
        self.tell("validating")
        self._began = self._now()

    def on_eval_step_end(self, context: CallbackContext) -> None:
        self.record.validation = (self._now() - self._began) * self._validation_batches

    def on_train_end(self, context: CallbackContext) -> None:
        super().on_train_end(context)
        record = self.record
        record.capacity = device_memory(Hardware(torch.cuda.get_device_name() if self._on_gpu else None))
        if self._on_gpu:
            record.memory = torch.cuda.max_memory_allocated() + self._beside_torch
            record.reserved = min(torch.cuda.max_memory_reserved() + self._beside_torch, record.capacity)
        else:
            record.memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def _now(self) -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    def _note_tokens(self, model: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        tokens, pads = args[0].flatten(), kwargs.get("padding_mask")
        self.record.has_pads = pads is not None
        checksum = (tokens * torch.arange(1, len(tokens) + 1, device=tokens.device)).sum()
        self._fed.append(torch.stack((checksum * 0 if pads is None else pads.sum(), checksum)))

    def _bias_hashes(self) -> dict[int, str]:
        """Read from the routers themselves, in one copy to the host."""
        biased = [counter for counter in self._balancing.counters if counter.router.expert_bias is not None]
        biases: Any = (
            torch.stack([counter.router.expert_bias for counter in biased]).cpu().numpy() if biased else []
        )
        return {
            self._places.index(counter.place): bias_hash(bias)
            for counter, bias in zip(biased, biases, strict=True)
        }

    def _state(self, context: CallbackContext) -> dict[str, list[float]]:
        parts = getattr(context.optimizer, "chained_optimizers", [context.optimizer])
        optimizers = [part.optimizer for part in parts if not part.is_stub_optimizer]
        groups = [(each, group) for each in optimizers for group in each.param_groups if group["params"]]
        kept = [
            tensor
            for optimizer, group in groups
            for weight in group["params"]
            for tensor in (weight, *(value for _, value in sorted(optimizer.state.get(weight, {}).items())))
            if isinstance(tensor, Tensor)
        ]
        return {
            "the weights": _norms(weight for chunk in context.model for weight in chunk.parameters()),
            "the optimizer's tensors": _norms(kept),
            "the learning rates": [float(group["lr"]) for _, group in groups],
            "the balancer's biases and state": _norms(self._balancing.controller.state),
        }


@torch.no_grad()
def _norms(tensors: Iterable[Tensor]) -> list[float]:
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    floats = (tensor if tensor.is_floating_point() else tensor.float() for tensor in local)
    return [
        float(torch.linalg.vector_norm(x, 1, dtype=torch.promote_types(x.dtype, torch.float32)))
        for x in floats
    ]
