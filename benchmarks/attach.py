"""What `attach` adds to a step of a small DeepSeek-V3: python benchmarks/attach.py

Equal models take turns, so that a busy machine slows them alike. Their weights stand still, and their
biases are put back before each step, so that all give their experts the same work.
"""

import statistics
import tempfile
import time

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from megatron_patches import attach

STEPS, WARM_UP, MICRO_BATCHES, BATCH = 40, 3, 2, (4, 128)
CONFIG = DeepseekV3Config(
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 32),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 4),
    **dict.fromkeys(("first_k_dense_replace", "n_group", "topk_group"), 1),
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=5,
    n_routed_experts=64,
)


def step_seconds(model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias.zero_()
    began = time.process_time()
    for ids in tokens:
        model(ids, torch.ones_like(ids), labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.process_time() - began


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for rule in (None, "id", "quantile"):
            torch.manual_seed(0)
            model = DeepseekV3ForCausalLM(CONFIG).train()
            jobs[rule] = model, torch.optim.AdamW(model.parameters(), lr=0)
            if rule:
                attach(*jobs[rule], rule, f"{folder}/{rule}")
        seconds = {rule: [] for rule in jobs}
        for _ in range(WARM_UP + STEPS):
            tokens = torch.randint(CONFIG.vocab_size, (MICRO_BATCHES, *BATCH))
            for rule, job in jobs.items():
                seconds[rule].append(step_seconds(*job, tokens))
    plain = seconds.pop(None)[WARM_UP:]
    print(f"without attach: {1e3 * statistics.median(plain):.1f} ms of CPU time a step")
    for rule, own in seconds.items():
        added = [1e3 * (ours - theirs) for ours, theirs in zip(own[WARM_UP:], plain, strict=True)]
        low, middle, high = statistics.quantiles(added)
        print(f"{rule}: {middle:+.1f} ms (quartiles {low:+.1f} to {high:+.1f})")


if __name__ == "__main__":
    main()
