"""Compare `idbal plan`'s memory estimate with real steps on one GPU.

    python benchmarks/memory.py [SLICE...] [KEY=VALUE...]

Each slice is four layers of small-top3 and its MTP module, with the 96 experts that one of eight
expert-parallel ranks holds, on mock data. `--cpu` only tries the code path: it trains a far smaller
model, and measures the whole process.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
from multiprocessing.connection import Connection
from typing import Any

BASE = (
    *("megatron.num_layers=4", "megatron.num_experts=96", "megatron.expert_model_parallel_size=1"),
    *("megatron.mock_data=true", "megatron.tokenizer_type=NullTokenizer", "megatron.vocab_size=1000"),
    *("megatron.global_batch_size=8", "megatron.train_iters=3", "megatron.lr_warmup_iters=0"),
    *("megatron.eval_iters=0", "megatron.num_workers=0"),
)
SLICES = {
    "batch-2": ("megatron.micro_batch_size=2",),
    "batch-4": ("megatron.micro_batch_size=4",),
    "recompute": ("megatron.micro_batch_size=4", "megatron.recompute_granularity=full"),
    "top-10": ("megatron.micro_batch_size=2", "megatron.moe_router_topk=10"),
    "megatron": ("megatron.micro_batch_size=1", "kernels=megatron"),
}
DEFAULT_SLICES = ("batch-2", "batch-4", "recompute")
ON_A_CPU = (
    *("device=cpu", "megatron.hidden_size=64", "megatron.seq_length=32", "megatron.padded_vocab_size=1024"),
    *("megatron.num_experts=16", "megatron.kv_channels=16", "megatron.linear_key_head_dim=8"),
    "megatron.linear_value_head_dim=8",
)
#: What is compared. The last two are what one micro-batch leaves in one layer.
PARTS = ("peak", "state", "DeltaNet layer", "attention layer")


def estimate(overrides: list[str], results: Connection) -> None:
    from megatron_patches.config import load_config
    from megatron_patches.plan import make_plan

    config = load_config("small-top3", overrides)
    plan = make_plan(config, gpus=1, gpu_memory=1e6)
    from megatron_patches.plan.activations import Activations

    sizes = Activations(plan.param_count, plan.flags)
    results.send(
        (plan.memory.total, plan.memory.state, *(sizes.layer(plan.param_count.layers[i]) for i in (1, 3)))
    )


def measure(overrides: list[str], results: Connection) -> None:
    """The second step: the first creates the optimizer's state, and tunes kernels."""
    import torch

    from megatron_patches.config import load_config
    from megatron_patches.train.launch import train

    config = load_config("small-top3", overrides)
    on_gpu = config.device != "cpu"
    kept: dict[int, int] = {}

    def allocated(peak: bool = False) -> int:
        if on_gpu:
            return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def watch(layer: Any) -> None:
        index = layer.layer_number - 1
        layer.register_forward_pre_hook(lambda *_: kept.update({index: -allocated()}))
        layer.register_forward_hook(lambda *_: kept.update({index: kept[index] + allocated()}))

    def callbacks() -> list[Any]:
        from megatron.core.utils import unwrap_model
        from megatron.training.callbacks import Callback

        class Measure(Callback):
            steps = 0

            def on_train_step_end(self, context: Any) -> None:
                self.steps += 1
                if self.steps == 2:
                    results.send((allocated(peak=True), allocated(), kept[1], kept[3]))
                    os._exit(0)  # before Megatron saves a checkpoint
                for layer in unwrap_model(context.model[0]).decoder.layers:
                    watch(layer)
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats()

        return [Measure()]

    train(config, callbacks)


def start(function: Any, overrides: list[str]) -> Connection:
    """Megatron keeps its settings in globals, so each job needs a process."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    context.Process(target=function, args=(overrides, writer)).start()
    writer.close()
    return reader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arguments", nargs="*", help=f"overrides, and any of: {', '.join(SLICES)}")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    names = [argument for argument in options.arguments if "=" not in argument] or DEFAULT_SLICES
    if unknown := set(names) - SLICES.keys():
        parser.error(f"unknown slice {unknown.pop()}")
    shared = [
        *(ON_A_CPU if options.cpu else ["device=cuda"]),
        *(argument for argument in options.arguments if "=" in argument),
    ]
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            overrides = [*BASE, *SLICES[name], *shared, f"run.dir={folder}"]
            readers = [start(function, overrides) for function in (estimate, measure)]
            try:
                estimated, measured = (reader.recv() for reader in readers)
            except EOFError:
                raise SystemExit(f"The slice {name} failed.") from None
            for child in multiprocessing.active_children():
                child.join()
        print(f"{name:<20}{'estimate':>12}{'measured':>12}{'error':>9}")
        for part, guess, truth in zip(PARTS, estimated, measured, strict=True):
            error = f"{guess / truth - 1:+.1%}" if truth else "-"
            print(f"  {part:<18}{guess / 2**30:8.3f} GiB{truth / 2**30:8.3f} GiB{error:>9}", flush=True)


if __name__ == "__main__":
    main()
