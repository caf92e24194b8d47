"""Which gains suit a router with softmax scores: python benchmarks/softmax_gains.py

A two-layer ERNIE 4.5 learns the bytes of a Python module for 100 steps. Prints MaxVio over the last 40.
"""

import argparse
import inspect
import tempfile

import torch
from transformers import Ernie4_5_MoeConfig, Ernie4_5_MoeForCausalLM

from megatron_patches import attach, load_run

TEXT = torch.tensor(list(inspect.getsource(argparse).encode()))
#: The middle one is a hair under the default, which `attach` would refuse.
GAINS = (0, 5.999e-3, 6e-4)


def maxvio(experts: int, topk: int, gain: float, seed: int) -> float:
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 16, "moe_intermediate_size": 16}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = Ernie4_5_MoeForCausalLM(Ernie4_5_MoeConfig(moe_num_experts=experts, moe_k=topk, **sizes | layers))
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-3)
    with tempfile.TemporaryDirectory() as folder:
        attach(model, optimizer, {"name": "id", "ki": gain, "kd": gain}, folder)
        for _ in range(100):
            ids = TEXT[torch.randint(len(TEXT) - 64, (16, 1)) + torch.arange(64)]
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return float(load_run(folder).maxvio[-40:].mean())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for experts, topk in ((16, 2), (32, 4), (64, 6)):
        results = (f"{gain:.0e}: {maxvio(experts, topk, gain, seed=0):.2f}" for gain in GAINS)
        print(f"top-{topk} of {experts}", *results, sep="  ")
