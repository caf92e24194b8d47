"""Time one job in this process: `python -m benchmarks.step.rank FOLDER`, which holds its request.

It uses only what release 0.2.0 has too, and imports `megatron_patches` from the request's tree.
"""

import json
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from benchmarks.step import peers
from benchmarks.step.models import flags

#: Steps for each number of micro-batches. Megatron's overlaps begin in a job's second step.
WARM_UP_STEPS, TIMED_STEPS = 2, 3
STEPS = WARM_UP_STEPS + TIMED_STEPS


def configure(request, folder):
    """The request's config, with a batch schedule that takes each number of micro-batches in turn."""
    from megatron_patches.config import load_config

    (name, *overrides), ranks = request["arguments"], request["ranks"]
    config = load_config(name, overrides)
    given, overrides = config.megatron, [*overrides, f"run.dir={folder}/run"]
    kinds = ("tensor_model", "pipeline_model", "context")
    replicas = ranks // math.prod(int(given.get(f"{kind}_parallel_size") or 1) for kind in kinds)
    sizes = [count * int(given["micro_batch_size"]) * replicas for count in request["micro_batches"]]
    starts = accumulate((STEPS * size * int(given["seq_length"]) for size in sizes), initial=0)
    schedule = " ".join(f"{start}:{size}" for start, size in zip(starts, sizes, strict=False))
    overrides += flags(global_batch_size="null", step_batch_size_schedule=schedule, eval_iters=0)
    overrides += flags(train_iters=100, lr_decay_iters=given.get("lr_decay_iters") or given["train_iters"])
    if rows := given.get("padded_vocab_size"):  # such a preset comes without data
        overrides += ["data=[]", *flags(mock_data="true", tokenizer_type="NullTokenizer", vocab_size=rows)]
    if ranks > 1:
        overrides += flags(
            fake_process_group="true", use_gloo_process_groups="false", exit_signal_handler="false"
        )
    return load_config(name, overrides)


def timer(request, folder):
    from megatron.core.num_microbatches_calculator import (
        get_current_global_batch_size,
        get_num_microbatches,
    )
    from megatron.training import get_args, get_run_config
    from megatron.training.callbacks import Callback

    class Timer(Callback):
        """A step lasts from its start to the next one's, so it includes the balancer and all logging."""

        def __init__(self):
            self.steps, self.last, self.profiler = defaultdict(list), None, None

        def on_data_init_start(self, context):
            if request["ranks"] > 1:
                get_run_config().data.dataset.path_to_cache = None  # rank 0 would fill it
                peers.share_the_probe(get_args().micro_batch_size * get_args().data_parallel_size)

        def on_train_step_start(self, context):
            torch.cuda.synchronize()
            state, args = context.train_state, get_args()
            now = time.perf_counter(), time.process_time(), state.num_floating_point_operations_so_far
            if self.profiler:
                write_profile(self.profiler, Path(request["profile"]))
                self.finish(context)
            if self.last:
                count, tokens, before = self.last
                seconds, cpu_seconds, operations = (b - a for a, b in zip(before, now, strict=True))
                step = {"seconds": seconds, "cpu_seconds": cpu_seconds, "tokens": tokens}
                step |= {"operations": operations / args.world_size, "loss": self.loss}
                self.steps[count].append(step | {"peak": torch.cuda.max_memory_allocated() / 2**30})
            if state.iteration == STEPS * len(request["micro_batches"]):
                if not request["profile"]:
                    self.finish(context)
                self.profiler = torch.profiler.profile(record_shapes=True)
                self.profiler.start()
            tokens = get_current_global_batch_size() * args.seq_length // args.world_size
            self.last = get_num_microbatches(), tokens, now

        def on_train_step_end(self, context):
            self.loss = context.loss_dict["lm loss"]

        def finish(self, context):
            rows = []
            for count, steps in self.steps.items():
                timed = steps[WARM_UP_STEPS:]
                row = {key: statistics.median(float(step[key]) for step in timed) for key in timed[0]}
                rows.append(row | {"micro_batches": count})
            if request["replay"]:
                from benchmarks.step.balancing import replay

                rows[-1] |= replay(context, get_args(), get_num_microbatches())
            tree = str(Path(sys.modules["megatron_patches"].__file__).parent.parent)
            Path(folder, "result.json").write_text(json.dumps({"tree": tree, "rows": rows}))
            os._exit(0)  # before Megatron saves a checkpoint

    session = sys.modules["megatron_patches.train.session"]
    if hasattr(session, "pretrain"):  # release 0.2.0 would save and stop at each new batch size
        session.pretrain = partial(session.pretrain, suppress_microbatch_rampup_handling=True)
    return [Timer()]


def write_profile(profiler, stem):
    profiler.stop()
    profiler.export_chrome_trace(f"{stem}.json.gz")
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    table = profiler.key_averages().table(sort_by=order, row_limit=80, max_name_column_width=90)
    Path(f"{stem}.txt").write_text(table)


def main(folder):
    request = json.loads(Path(folder, "request.json").read_text())
    sys.path.insert(0, request["tree"])
    if request["ranks"] > 1:
        peers.pretend(request["ranks"])
    if torch.cuda.is_available():
        from benchmarks.gpu import tune_quickly

        tune_quickly()
    from megatron_patches.train.launch import train

    train(configure(request, folder), lambda: timer(request, folder))


if __name__ == "__main__":
    main(sys.argv[1])
