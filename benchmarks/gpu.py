"""What the GPU benchmarks share: timing, the card's measured ceilings, and quicker autotuning."""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from triton.runtime.autotuner import Autotuner


def measure(work, budget_ms=60):
    """Milliseconds a call, launch overhead included (the median of 3 batches), and peak extra GiB."""
    work()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    resident = torch.cuda.memory_allocated()
    repeats = max(1, min(50, int(budget_ms / _batch(work, 1))))
    peak = (torch.cuda.max_memory_allocated() - resident) / 2**30
    return statistics.median(_batch(work, repeats) for _ in range(3)), peak


def _batch(work, repeats):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


@functools.cache
def ceilings():
    """Bytes and bf16 operations a millisecond, from a large copy and a large matrix product."""
    source = torch.randn(8 * 8192, 8192, device="cuda", dtype=torch.bfloat16)
    target, square = torch.empty_like(source), source[:8192]
    return (
        2 * source.nbytes / measure(lambda: target.copy_(source))[0],
        2 * 8192**3 / measure(lambda: square @ square.T)[0],
    )


def roofline(bytes_moved, operations):
    bandwidth, rate = ceilings()
    return max(bytes_moved / bandwidth, operations / rate)


def parameter(*shape, std=0.02):
    """A bf16 weight with an fp32 gradient buffer, as Megatron sets it up."""
    weight = torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=std).requires_grad_()
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    return weight


def accumulate(*weights):
    """What Megatron's gradient hook does after each backward pass."""
    for weight in weights:
        if not getattr(weight, "grad_added_to_main_grad", False):
            weight.main_grad.add_(weight.grad)
        weight.grad, weight.grad_added_to_main_grad = None, False


@functools.cache
def tune_quickly():
    """Liger and fla try hundreds of configurations, compiling one at a time. Compile them in parallel."""
    prune = Autotuner.prune_configs

    def compile_all(tuner, kwargs):
        configs = prune(tuner, kwargs)
        tuner.do_bench = lambda call, quantiles: triton.testing.do_bench(call, 1, 6, quantiles=quantiles)
        # A configuration that fails here fails again in the tuner, which handles it.
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                tuner.fn.run(*tuner.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})
        return configs

    Autotuner.prune_configs = compile_all


def print_table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(
            f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, float) else str(cell) for cell in row)} |",
            flush=True,
        )
