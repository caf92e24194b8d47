"""For `LookAhead`: set a new model's biases before step 1, on samples that the run never trains on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunDataIterator
from megatron.training import get_args, get_run_config, get_train_state, training
from megatron.training.datasets.data_samplers import MegatronPretrainingSampler
from torch.utils.data import DataLoader

from megatron_patches.balancers.statistics import LookAhead
from megatron_patches.balancing import Controller
from megatron_patches.compat import upstream
from megatron_patches.megatron_args import batches


class Source(NamedTuple):
    dataset: Any
    collate: Callable[..., Any]
    #: Whether the run reads it from its start, and so leaves its end alone.
    in_order: bool


class Calibration:
    """Runs the passes before step 1. Make one before Megatron builds its data loaders.

    It keeps none of them: a loader's workers ignore SIGTERM, so one that is alive at exit hangs the job.
    """

    def __init__(self) -> None:
        #: For each model chunk, its training and validation set.
        self._sources: list[list[Source | None]] = []
        self._train: dict[str, Any] = {}
        #: What Megatron's pipeline schedules need besides the model, filled in when training starts.
        self.schedule: dict[str, Any] = {}
        self._stop_noting = upstream.note_training_inputs(self._note_loaders, self._note_arguments)

    def _note_loaders(self, train: Any, valid: list[Any] | None, test: Any) -> None:
        self._sources.append([_source(train), _source(valid and valid[0])])

    def _note_arguments(self, arguments: dict[str, Any]) -> None:
        self.schedule |= {name: arguments.get(name) for name in ("pg_collection", "p2p_communicator")}
        self._train = self.schedule | {
            name: arguments[name] for name in ("forward_step_func", "model", "config")
        }

    def run(
        self, controller: Controller, request: LookAhead, is_new: bool, say: Callable[[str], None]
    ) -> None:
        """Calibrate. Each pass is one batch of Megatron's own evaluation, and one update.

        A model that is not new must start with its own routing, and so at its own loss.
        """
        self._stop_noting()
        state, config = get_train_state(), get_run_config()
        if not is_new or not request.calibration:
            return
        source, passes = self._choose_source(request.calibration, controller.device)
        if passes < request.calibration:
            say(
                f"Calibrating on {passes} of {request.calibration} batches: no more samples lie past the "
                "run's end or in a validation set. The first steps will be less even."
            )
        if not passes:
            return
        samples = passes * config.validation.eval_global_batch_size
        iterators = [_last_samples(sources[source], samples) for sources in self._sources]
        interleaved = config.model.transformer.virtual_pipeline_model_parallel_size is not None
        # Past the job's time limit, an evaluation returns early and leaves the model in evaluation mode.
        kept = state.consumed_valid_samples, config.train.exit_duration_in_mins
        config.train.exit_duration_in_mins = None
        for done in range(passes):
            with controller.calibrating(request.calibrating(done)):
                training.evaluate(
                    data_iterator=iterators if interleaved else iterators[0],
                    process_non_loss_data_func=None,
                    eval_iters=1,
                    **self._train,
                )
        state.consumed_valid_samples, config.train.exit_duration_in_mins = kept

    def _choose_source(self, wanted: int, device: torch.device) -> tuple[int, int]:
        """The training set (0) if its spare samples are enough, else the one that has more; and the passes.

        Megatron shuffles whole epochs, so a training set is usually longer than the run.
        """
        config, unknown = get_run_config(), 2**62
        trained = batches.total_samples(vars(get_args()))
        spare = [unknown, unknown]  # some ranks read no data
        for train, valid in self._sources:
            if train is not None:
                spare = [(len(train.dataset) - trained) * train.in_order, len(valid.dataset) if valid else 0]
        agreed = torch.tensor(spare, device=device)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
        batch = config.validation.eval_global_batch_size
        passes = [0 if n == unknown else max(0, min(wanted, n // batch)) for n in agreed.tolist()]
        return passes.index(max(passes)), max(passes)


def _source(loader: Any) -> Source | None:
    """A loader's data set; nothing for an `external` loader, which cannot be read twice."""
    if loader is None or get_run_config().data.dataloader.dataloader_type == "external":
        return None
    return Source(
        loader.dataset, loader.collate_fn, isinstance(loader.batch_sampler, MegatronPretrainingSampler)
    )


def _last_samples(source: Source | None, count: int) -> RerunDataIterator | None:
    """Iterate over a data set's end with a new loader, so that Megatron's stay where they are."""
    if source is None:
        return None
    size, group = len(source.dataset), parallel_state.get_data_parallel_group()
    micro_batch = get_run_config().validation.eval_micro_batch_size
    sampler = MegatronPretrainingSampler(size, size - count, micro_batch, group.rank(), group.size())
    # Without a generator of its own, a loader draws from the one that dropout uses on a CPU.
    loader = DataLoader(
        source.dataset, batch_sampler=sampler, collate_fn=source.collate, generator=torch.Generator()
    )
    return RerunDataIterator(iter(loader))
