"""Whole training steps through `idbal train`, with `kernels: auto` beside `kernels: megatron`.

python -m benchmarks.step tiny [KEY=VALUE]...   # any config, on this machine's device
python -m benchmarks.step --slice               # four layers of the Small model on one 80 GB GPU
python -m benchmarks.step --balancer            # what balancing and metrics add to a step
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

H100_PEAK = 989e12
WARM_UP_STEPS, TIMED_STEPS = 1, 3
ONE_GPU = [
    *("small-top3", "data=[]", "megatron.mock_data=true", "megatron.tokenizer_type=NullTokenizer"),
    *("megatron.vocab_size=248320", "megatron.expert_model_parallel_size=1", "megatron.eval_iters=0"),
]
# Adam's state for 768 experts does not fit on one card, even at four layers.
SGD = ["megatron.optimizer=sgd", "megatron.sgd_momentum=0", "megatron.use_distributed_optimizer=false"]
SGD += ["megatron.overlap_param_gather=false", "megatron.weight_decay=0"]


def sized(layers, micro_batch, batch, *more):
    sizes = {"num_layers": layers, "micro_batch_size": micro_batch, "global_batch_size": batch}
    return [*ONE_GPU, *(f"megatron.{name}={size}" for name, size in sizes.items()), *more]


SLICE = sized(4, 1, 2, *SGD)
# All 21 routers of 768 experts, and one GPU's share of a step on 64. The experts are narrowed to fit.
FULL_DEPTH = sized(20, 2, 16, "megatron.moe_ffn_hidden_size=32", *SGD)
# Every shape that the GPU check trains, so that their kernels compile side by side.
WARM_UPS = [sized(4, size, size, "megatron.num_experts=16", *SGD) for size in (1, 2)]


def timed_run(arguments, *options):
    """Median seconds a step, and more, from a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.step", "--into", folder, *options, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        if not Path(folder, "result.json").exists():
            sys.exit(done.stdout + done.stderr)
        return json.loads(Path(folder, "result.json").read_text())


def train_and_time(arguments, folder, replay):
    import torch

    from megatron_patches.config import load_config
    from megatron_patches.train.launch import train

    def callbacks():
        from megatron.training import get_args
        from megatron.training.callbacks import Callback

        class Timer(Callback):
            def on_train_step_start(self, context):
                torch.cuda.synchronize()
                starts.append(time.perf_counter())
                if len(starts) <= WARM_UP_STEPS + TIMED_STEPS:
                    return
                args, state = get_args(), context.train_state
                result = {
                    "seconds": statistics.median(b - a for a, b in pairwise(starts[WARM_UP_STEPS:])),
                    "tokens": args.global_batch_size * args.seq_length,
                    "operations": state.num_floating_point_operations_so_far / state.iteration,
                    "peak": torch.cuda.max_memory_allocated() / 2**30,
                    "loss": float(context.loss_dict["lm loss"]),
                }
                if replay:
                    result |= replay_balancing(context, args)
                Path(folder, "result.json").write_text(json.dumps(result))
                os._exit(0)  # before Megatron saves a checkpoint

        starts = []
        return [Timer()]

    if torch.cuda.is_available():
        from benchmarks.gpu import tune_quickly

        tune_quickly()
    train(load_config(arguments[0], [*arguments[1:], f"run.dir={folder}/run"]), callbacks)


def replay_balancing(context, args):
    """Seconds for a step's counting, update and metrics alone, so with nothing to hide behind.

    Also counts the waits for the device before the results are collected.
    """
    import gc

    import torch

    from megatron_patches.hooks import BalancerCallback
    from megatron_patches.kernels.assignments import sort_assignments

    (balancing,) = (found for found in gc.get_objects() if type(found) is BalancerCallback)
    x = torch.randn(args.seq_length, args.micro_batch_size, args.hidden_size, device="cuda").bfloat16()
    calls = [(counter, counter.router.forward(x)) for counter in balancing.counters]
    for _, (_, chosen) in calls:
        sort_assignments(chosen, args.num_experts)  # the experts need it in any case
    seconds, syncs, steered = [], set(), getattr(balancing.controller.collector, "chunks", [])
    for _ in range(20):
        torch.cuda.synchronize()
        began = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            balancing.on_train_step_start(context)
            for _ in range(args.global_batch_size // args.micro_batch_size):
                for chunk in steered:
                    chunk.before_forward()
                for counter, output in calls:
                    counter.after_router(counter.router, (x,), {}, output)
                for chunk in steered:
                    chunk.after_forward(None, None, None)
            balancing.controller.end_attempt()
            balancing.on_train_step_end(context)
            torch.cuda.set_sync_debug_mode("default")
        syncs |= {f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)}
        torch.cuda.synchronize()
        balancing.on_log(context)
        seconds.append(time.perf_counter() - began)
        context.train_state.iteration += 1
    return {"balancing": statistics.median(seconds), "syncs": sorted(syncs)}


def describe(result):
    seconds = result["seconds"]
    line = f"{seconds:.3f} s a step, {result['tokens'] / seconds:,.0f} tokens/s, loss {result['loss']:.4f}"
    if result["peak"]:
        line += (
            f", {result['operations'] / seconds / H100_PEAK:.1%} of an H100's peak, {result['peak']:.1f} GiB"
        )
    return line


def compare(name, arguments):
    seconds = []
    for kernels in ("auto", "megatron"):
        result = timed_run([*arguments, f"kernels={kernels}"])
        print(f"{name}, kernels={kernels}: {describe(result)}", flush=True)
        seconds.append(result["seconds"])
    print(f"Speed-up: {seconds[1] / seconds[0]:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arguments", nargs="*")
    parser.add_argument("--slice", action="store_true")
    parser.add_argument("--balancer", action="store_true")
    parser.add_argument("--adaptive", action="store_true", help="with --balancer: also time `adaptive`")
    parser.add_argument("--warm-up", action="store_true", help="only fill the compilers' caches")
    parser.add_argument("--into", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.into:
        train_and_time(options.arguments, options.into, options.balancer)
    if options.warm_up:
        with ThreadPoolExecutor() as pool:
            list(pool.map(timed_run, WARM_UPS))
    if options.arguments:
        compare(" ".join(options.arguments), options.arguments)
    if options.slice:
        compare("Four layers and MTP of Small, 768 experts, SGD", SLICE)
    balancers = [["balancer=id"]] + [["balancer=adaptive", "balancer.calibration=0"]] * options.adaptive
    for balancer in balancers * options.balancer:
        result = timed_run([*FULL_DEPTH, *balancer], "--balancer")
        print(f"All 21 layers of Small with narrow experts, {balancer[0]}: {describe(result)}")
        share = result["balancing"] / result["seconds"]
        print(f"Balancing and metrics: {1e3 * result['balancing']:.2f} ms ({share:.2%} of a step)")
        if result["syncs"]:
            sys.exit(f"Host syncs at {result['syncs']}")
        print("No host sync")


if __name__ == "__main__":
    main()
