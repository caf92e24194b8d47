"""Faults to plant in a rank before `idbal check` starts. Each takes the rank, and its stages inherit it."""

import functools
import os
import shutil
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist


def together(plants, rank):
    for plant in plants:
        plant(rank)


def around(owner, name):
    """Decorator: `owner.name(...)` becomes `decorated(original, ...)`."""
    original = getattr(owner, name)

    def install(patch):
        setattr(owner, name, functools.wraps(original)(lambda *args, **kw: patch(original, *args, **kw)))

    return install


def after_step(step, act):
    """Call `act(callback, context)` after the balancer's update in a step."""
    from megatron_patches.hooks import BalancerCallback

    @around(BalancerCallback, "on_train_step_end")
    def then_act(original, callback, context):
        original(callback, context)
        if context.train_state.iteration + 1 == step:
            act(callback, context)


def old_triton(rank):
    import triton

    if rank == 1:
        triton.__version__ = "2.0.0"


def unshared_folder(rank):
    from megatron_patches.check import scratch

    if rank == 1:
        scratch.VISIBLE_SECONDS = 0
        around(Path, "exists")(
            lambda exists, path, **kwargs: ".idbal-check" not in str(path) and exists(path)
        )


def garbled_all_to_all(rank):
    @around(dist, "all_to_all_single")
    def garble(original, received, sent, **kwargs):
        original(received, sent.flip(-1).contiguous() if rank == 1 else sent, **kwargs)


def lossy_all_reduce(rank):
    @around(dist, "all_reduce")
    def lose(original, tensor, **kwargs):
        if rank == 1:
            tensor[-1] = 0
        original(tensor, **kwargs)


def slow_link(rank):
    if rank == 2:
        around(dist, "all_reduce")(lambda original, *args, **kw: time.sleep(0.4) or original(*args, **kw))


def slow_processor(rank):
    if rank == 2:
        around(torch, "mm")(lambda original, *args: time.sleep(0.4) or original(*args))


def starved_cpu(rank):
    """Its process gets a small share of a core."""
    if rank == 1:
        around(time, "perf_counter")(lambda clock: time.sleep(1e-4) or clock())


def wrong_expert_output(rank):
    from megatron_patches.model.experts import StackedExperts

    @around(StackedExperts, "forward")
    def scale(original, *args, **kwargs):
        out = original(*args, **kwargs)
        return out + 0.25 * out.detach()


def wrong_expert_gradient(rank, factor=1.01):
    """The forward pass stays exact, so the loss cannot show it."""
    from megatron_patches.model.experts import StackedExperts

    @around(StackedExperts, "forward")
    def scale(original, *args, **kwargs):
        out = original(*args, **kwargs)
        return out.detach() + factor * (out - out.detach())


def wrong_loss(rank):
    from megatron_patches.model.head import FusedLossModel

    @around(FusedLossModel, "compute_language_model_loss")
    def shift(original, model, labels, logits, return_argmax=False):
        out = original(model, labels, logits, return_argmax)
        return out if return_argmax or not model.fused_loss else out + 0.05


def router_without_bias(rank):
    from megatron_patches.model import router

    around(router, "route")(lambda route, x, weight, bias, *rest, **kw: route(x, weight, None, *rest, **kw))


def double_count(rank):
    from megatron_patches.balancing import RouterCounter

    @around(RouterCounter, "count")
    def twice(original, counter, counts, *rest):
        original(counter, counts * (2 if rank == 0 and counter.place.is_mtp else 1), *rest)


def drifting_bias(rank):
    if rank == 0:
        after_step(3, lambda callback, _: callback.counters[1].router.expert_bias[0].add_(1e-6))


def small_memory(rank):
    from megatron_patches.megatron_args import param_memory

    param_memory.device_memory = lambda hardware: 1 << 27


def small_disk(rank):
    """Room for the check's one checkpoint, but not for all of a long run's."""
    around(shutil, "disk_usage")(lambda original, path: original(path)._replace(free=1 << 30))


def forgetful_optimizer(rank):
    from megatron_patches.hooks import BalancerCallback

    @around(BalancerCallback, "on_train_start")
    def forget(original, callback, context):
        original(callback, context)
        for part in context.optimizer.chained_optimizers:
            for state in part.optimizer.state.values():
                state["exp_avg"].zero_()


def forgetful_balancer(rank):
    from megatron_patches.checkpoint import contents

    contents.load_state = lambda *args, **kwargs: None


def forgetful_loader(rank):
    from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

    @around(MegatronPretrainingSampler, "__iter__")
    def from_the_start(original, sampler):
        sampler.consumed_samples = 0
        return original(sampler)


def crash(rank):
    if rank == 1:
        after_step(3, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def out_of_memory(rank):
    def allocate(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    if rank == 0:
        after_step(2, allocate)


def hang(marker, rank, frozen=False):
    """Rank 1 stops in its second step. No clock runs until then, however loaded the machine is."""
    from megatron_patches.check.child import Child

    def stuck_here(*_):
        marker.touch()
        if frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(3600)

    around(Child, "silence")(lambda silence, child: silence(child) if marker.exists() else 0)
    if rank == 1:
        after_step(2, stuck_here)


def pause_after_the_save(marker, rank):
    def pause(*_):
        (marker / str(os.getpid())).touch()
        time.sleep(3600)

    after_step(6, pause)
