"""For `adaptive`: set the biases before step 1, on samples that the run never trains on."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import get_run_config, get_train_state, training
from megatron.training.datasets.data_samplers import MegatronPretrainingSampler
from torch.utils.data import DataLoader

from megatron_patches.balancers import AdaptiveBalancer
from megatron_patches.compat import upstream
from megatron_patches.hooks.controller import Controller


class Calibration:
    """Make one before Megatron builds its data loaders."""

    def __init__(self) -> None:
        #: For each model chunk, its training and validation loaders.
        self._loaders: list[tuple[Any, Any]] = []
        self._train: dict[str, Any] = {}
        self._stop_noting = upstream.note_training_inputs(
            lambda train, valid, _: self._loaders.append((train, valid and valid[0])), self._train.update
        )

    def run(self, controller: Controller, rule: AdaptiveBalancer, say: Callable[[str], None]) -> None:
        """Each pass is one batch of Megatron's own evaluation, and one update."""
        self._stop_noting()
        state, config = get_train_state(), get_run_config()
        if state.iteration > 0 or not rule.calibration:
            return
        source, passes = self._choose_source(rule.calibration, controller.device)
        if passes < rule.calibration:
            say(
                f"Calibrating on {passes} of {rule.calibration} batches: no more samples lie past the run's "
                "end or in a validation set. The first steps will be less even."
            )
        if not passes:
            return
        samples = passes * config.validation.eval_global_batch_size
        iterators = [_last_samples(loaders[source], samples) for loaders in self._loaders]
        interleaved = config.model.transformer.virtual_pipeline_model_parallel_size is not None
        # Past the job's time limit, an evaluation returns early and leaves the model in evaluation mode.
        kept = state.consumed_valid_samples, config.train.exit_duration_in_mins
        config.train.exit_duration_in_mins = None
        for done in range(passes):
            with controller.calibrating(rule.calibrating(done)):
                training.evaluate(
                    self._train["forward_step_func"],
                    iterators if interleaved else iterators[0],
                    self._train["model"],
                    None,
                    self._train["config"],
                    eval_iters=1,
                    pg_collection=self._train.get("pg_collection"),
                    p2p_communicator=self._train.get("p2p_communicator"),
                )
        state.consumed_valid_samples, config.train.exit_duration_in_mins = kept

    def _choose_source(self, wanted: int, device: torch.device) -> tuple[int, int]:
        """The training set (0) if its spare samples are enough, else the one that has more; and the passes.

        Megatron shuffles whole epochs, so a training set is usually longer than the run.
        """
        config, unknown = get_run_config(), 2**62
        trained = config.train.train_samples or config.train.train_iters * config.train.global_batch_size
        spare = [unknown, unknown]  # some ranks read no data
        if config.data.dataloader.dataloader_type == "external":
            spare = [0, 0]
        else:
            for train, valid in self._loaders:
                if train is not None:
                    in_order = isinstance(train.batch_sampler, MegatronPretrainingSampler)
                    spare = [
                        (len(train.dataset) - trained) * in_order,
                        0 if valid is None else len(valid.dataset),
                    ]
        agreed = torch.tensor(spare, device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
        batch = config.validation.eval_global_batch_size
        passes = [0 if n == unknown else max(0, min(wanted, n // batch)) for n in agreed.tolist()]
        return passes.index(max(passes)), max(passes)


def _last_samples(loader: Any, count: int) -> RerunDataIterator | None:
    """A loader of its own, so that Megatron's stay where they are."""
    if loader is None:
        return None
    config, size = get_run_config(), len(loader.dataset)
    group = parallel_state.get_data_parallel_group()
    sampler = MegatronPretrainingSampler(
        size, size - count, config.validation.eval_micro_batch_size, group.rank(), group.size()
    )
    # Without a generator of its own, a loader draws from the one that dropout uses on a CPU.
    own = DataLoader(
        loader.dataset, batch_sampler=sampler, collate_fn=loader.collate_fn, generator=torch.Generator()
    )
    return RerunDataIterator(iter(own))
