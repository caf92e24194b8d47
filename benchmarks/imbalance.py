"""What balance is worth: the expert time of the slowest rank, under the loads that real runs produced.

    python -m benchmarks.imbalance runs/demo

The loads of evenly spaced steps and every backbone layer are scaled to one micro-batch of the Small
model on 8 expert-parallel ranks. A rank's time is its experts' forward and backward on one GPU.
"""

import statistics
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu import accumulate, measure, parameter, print_table
from megatron_patches import load_run
from megatron_patches.kernels.experts import routed_experts

RANKS, TOKENS_A_RANK, HIDDEN, WIDTH, STEPS = 8, 8192, 1024, 384, 10


def rank_milliseconds(counts, fc1, fc2):
    experts = torch.repeat_interleave(torch.from_numpy(counts).cuda())[:, None]
    x = torch.randn(len(experts), HIDDEN, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weights = torch.ones(len(experts), 1, device="cuda")

    def work():
        routed_experts(x, experts.clone(), weights, fc1, fc2).backward(x.detach())
        accumulate(fc1, fc2)
        x.grad = None

    return measure(work, budget_ms=3)[0]


def row(folder):
    run = load_run(folder)
    local, assignments = run.info["experts"] // RANKS, RANKS * TOKENS_A_RANK * run.info["topk"]
    weights = parameter(local, 2 * WIDTH, HIDDEN), parameter(local, HIDDEN, WIDTH)
    counts = run.counts[np.linspace(0, len(run.counts) - 1, STEPS).astype(int)][:, ~run.is_mtp]
    loads = (counts * assignments // counts.sum(-1, keepdims=True)).reshape(-1, RANKS, local)
    busiest = [by_rank[by_rank.sum(-1).argmax()] for by_rank in loads]
    times = [rank_milliseconds(counts, *weights) for counts in busiest]
    even = rank_milliseconds(np.full(local, assignments // RANKS // local), *weights)
    share = statistics.mean(float(counts.sum()) for counts in busiest) * RANKS / assignments
    return run.info["settings"]["balancer"], share, statistics.mean(times), max(times), even


if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(False)
    folders = [info.parent for root in sys.argv[1:] for info in sorted(Path(root).rglob("run.json"))]
    header = ["balancer", "busiest rank / mean", "its mean ms", "its worst ms", "ms at even loads"]
    print_table("Experts of the busiest of 8 ranks", header, map(row, folders))
