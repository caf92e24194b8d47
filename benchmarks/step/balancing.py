"""A step's counting, update and metrics alone, so with nothing to hide behind."""

import gc
import statistics
import time
import warnings

import torch

from megatron_patches.balancers.statistics import LookAhead, ScoreHistogram
from megatron_patches.hooks import BalancerCallback
from megatron_patches.kernels.assignments import sort_assignments

REPEATS = 10


def replay(context, args, micro_batches):
    """Their seconds, and the places where they wait for a GPU before the results are collected.

    What a rule adds inside the router is not replayed, and `quantile` cannot update without it. Nor is
    a look-ahead, and the one wait in which `adaptive` asks whether it is due is not reported.
    """
    (balancing,) = (found for found in gc.get_objects() if type(found) is BalancerCallback)
    request = balancing.config.balancer.statistics()
    is_looking = isinstance(request, LookAhead) and request.is_due(balancing.controller.state)
    if is_looking or isinstance(request, ScoreHistogram):
        return {"balancing": None}
    shape = args.seq_length, args.micro_batch_size, args.hidden_size
    x = torch.randn(shape, device="cuda", dtype=args.params_dtype)
    with torch.no_grad():
        calls = [(counter, counter.router.forward(x)) for counter in balancing.counters]
    for _, (_, chosen) in calls:
        sort_assignments(chosen, args.num_experts).counts()  # the exchange needs them in any case
    seconds, syncs = [], set()
    watch = torch.cuda.set_sync_debug_mode if x.is_cuda else lambda mode: None
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            watch("warn")
            balancing.on_train_step_start(context)
            for _ in range(micro_batches):
                for counter, output in calls:
                    counter.after_router(counter.router, (x,), {}, output)
            balancing.controller.end_attempt()
            balancing.on_train_step_end(context)
            watch("default")
        syncs |= {f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)}
        torch.cuda.synchronize()
        balancing.on_log(context)
        seconds.append(time.perf_counter() - began)
        context.train_state.iteration += 1
    syncs = sorted(place for place in syncs if "look_ahead.py" not in place)
    return {"balancing": statistics.median(seconds), "syncs": syncs}
