"""The MoE layer, the router and the two heads beside their peers, on one GPU in bf16.

    python -m benchmarks.layers [moe] [router] [heads] [--shapes quick|default|all] [--fused]

Each figure is a forward and a backward pass, with weight gradients accumulated in fp32.
Needs `pip install liger-kernel==0.8.7`. Megatron runs without Transformer Engine's fusions.
"""

import argparse
import itertools

import torch
import torch.nn.functional as F

from benchmarks.gpu import accumulate, ceilings, measure, parameter, print_table, roofline, tune_quickly
from megatron_patches.kernels.assignments import sort_assignments
from megatron_patches.kernels.experts import routed_experts
from megatron_patches.kernels.experts_fused import fused_experts
from megatron_patches.kernels.loss import linear_cross_entropy
from megatron_patches.kernels.routing import route

VOCABULARY = 248_320
# Hidden size and expert width. No tile size was tuned on "other".
MODELS = {"Small": (1024, 384), "Medium": (2048, 512), "Large": (2048, 512), "other": (1536, 320)}
# Model, local experts, top-K, tokens, skewed loads. Liger tunes once a model, on its first row.
SHAPES = [
    ("Small", 768, 3, 16384, False),
    ("Small", 768, 3, 16384, True),
    ("Small", 768, 3, 4096, False),
    ("Small", 768, 3, 65536, False),
    ("Small", 768, 10, 16384, False),
    ("Small", 96, 3, 4096, False),
    ("Small", 96, 3, 16384, False),
    ("Small", 96, 3, 16384, True),
    ("Small", 96, 10, 65536, False),
    ("Large", 768, 10, 16384, False),
    ("Large", 96, 10, 16384, False),
    ("Medium", 256, 8, 16384, False),
    ("other", 200, 6, 10000, False),
    ("other", 200, 6, 10000, True),
]
ALL_SHAPES = [
    *itertools.product(("Small", "Large"), (768, 96), (3, 10), (16384, 4096, 65536), (False, True)),
    *SHAPES[-3:],
]
MOE_SHAPES = {"quick": [SHAPES[0], SHAPES[6]], "default": SHAPES, "all": ALL_SHAPES}


def activations(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def torch_route(x, weight, bias, topk):
    """The peers' router. Its product is in bf16, which is cheaper and less exact than ours."""
    scores = F.linear(x, weight).float().sigmoid()
    experts = (scores + bias).topk(topk, sorted=False).indices
    chosen = scores.gather(1, experts)
    return chosen / chosen.sum(-1, keepdim=True), experts


def liger_experts(x, experts, weights, fc1, fc2):
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, fc1, fc2, experts.int(), weights.to(x.dtype))


def grouped_mm_experts(x, experts, weights, fc1, fc2):
    assignments = sort_assignments(experts, len(fc1))
    order = assignments.order
    tokens, ends = order // experts.shape[1], assignments.offsets[1:].int()
    gate, up = F.grouped_mm(x.index_select(0, tokens), fc1.mT, offs=ends).chunk(2, -1)
    hidden = F.silu(gate) * up * weights.flatten()[order, None].to(x.dtype)
    return torch.zeros_like(x).index_add_(0, tokens, F.grouped_mm(hidden, fc2.mT, offs=ends))


def moe_row(model, experts, topk, tokens, skewed, fused):
    torch.manual_seed(0)
    hidden, width = MODELS[model]
    weights = [
        parameter(experts, hidden),
        parameter(experts, 2 * width, hidden),
        parameter(experts, hidden, width),
    ]
    x, grad = activations(tokens, hidden).requires_grad_(), activations(tokens, hidden)
    bias = torch.randn(experts, device="cuda") * (0.05 if skewed else 0)

    def layer(router, mix):
        def work():
            scores, chosen = router(x, weights[0], bias, topk)
            mix(x, chosen, scores, *weights[1:]).backward(grad)
            accumulate(*weights)
            x.grad = None

        return measure(work)

    ours, liger = layer(route, fused_experts if fused else routed_experts), layer(torch_route, liger_experts)
    grouped = layer(torch_route, grouped_mm_experts)
    counts = sort_assignments(route(x, weights[0], bias, topk)[1], experts).counts()
    # A used weight is read twice in bf16, and its gradient read and written in fp32.
    moved = 12 * int((counts > 0).sum()) * 3 * hidden * width + 4 * x.nbytes
    floor = roofline(moved, tokens * hidden * (18 * topk * width + 2 * experts))
    return (
        *(model, experts, topk, tokens, float(counts.max() / counts.float().mean() - 1)),
        *(
            ours[0],
            liger[0],
            grouped[0],
            min(liger[0], grouped[0]) / ours[0],
            floor,
            f"{floor / ours[0]:.0%}",
        ),
        f"{ours[1]:.1f} / {liger[1]:.1f} / {grouped[1]:.1f}",
    )


def router_row(hidden, topk, tokens):
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
    from megatron.core.transformer.moe.router import TopKRouter

    from megatron_patches.model.router import IndexRouter

    config = TransformerConfig(
        **{"num_layers": 1, "hidden_size": hidden, "num_attention_heads": 16, "add_bias_linear": False},
        **{"num_moe_experts": 768, "moe_router_topk": topk, "moe_router_score_function": "sigmoid"},
        **{"moe_router_enable_expert_bias": True, "moe_router_load_balancing_type": "none"},
        **{"moe_router_dtype": "fp32", "params_dtype": torch.bfloat16, "moe_ffn_hidden_size": 384},
    )
    x, results = activations(tokens, 1, hidden).requires_grad_(), []
    for kind in (IndexRouter, TopKRouter):
        router = kind(config, get_default_pg_collection()).cuda()
        router.weight = torch.nn.Parameter(parameter(768, hidden))
        router.weight.main_grad = torch.zeros_like(router.weight, dtype=torch.float32)
        grad = torch.randn_like(router(x)[0])

        def work(router=router, grad=grad):
            weights, chosen = router(x)
            if chosen.dtype != torch.bool:  # Megatron's router counts by itself
                sort_assignments(chosen, 768).counts()
            weights.backward(grad)
            accumulate(router.weight)
            x.grad = None

        results.append(measure(work))
    (ours, our_peak), (theirs, their_peak) = results
    floor = roofline(3 * x.nbytes, 2 * tokens * hidden * 768)
    return hidden, topk, tokens, ours, theirs, theirs / ours, floor, f"{our_peak:.2f} / {their_peak:.2f}"


def heads_row(hidden, tokens, fused):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Liger
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    weight, group = parameter(VOCABULARY, hidden), torch.distributed.group.WORLD
    inputs = [activations(tokens, hidden).requires_grad_() for _ in ("MTP", "LM")]
    targets = torch.randint(VOCABULARY, (tokens,), device="cuda")

    def both_heads(loss):
        def work():
            sum(loss(x) for x in inputs).backward()
            accumulate(weight)
            inputs[0].grad = inputs[1].grad = None

        try:
            return measure(work)
        except torch.OutOfMemoryError:
            return float("inf"), float("inf")

    def megatron(x):
        return vocab_parallel_cross_entropy(
            F.linear(x, weight)[:, None], targets[:, None], tp_group=group
        ).mean()

    def liger(chunks):
        # Its defaults, but for fp32 accumulation.
        options = (None, None, -100, 0.0, 0.0, "mean", None, False, torch.float32, *[False] * 3, None, None)
        factor = -(-VOCABULARY // (chunks * hidden))  # its own choice would be chunks of a few dozen tokens
        return both_heads(lambda x: Liger.apply(x, weight, targets, *options, factor)[0])

    ours = both_heads(
        lambda x: linear_cross_entropy(x, weight, targets, last_use=x is inputs[1], fused=fused)[0].mean()
    )
    stock = both_heads(megatron)
    best_liger = min(liger(chunks) for chunks in (max(1, tokens // 8192), max(2, tokens // 4096)))
    floor = roofline(0, 12 * tokens * hidden * VOCABULARY)
    memory = f"{ours[1]:.1f} / {stock[1]:.1f} / {best_liger[1]:.1f}"
    return (
        hidden,
        tokens,
        ours[0],
        stock[0],
        best_liger[0],
        min(stock[0], best_liger[0]) / ours[0],
        floor,
        memory,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["moe", "router", "heads"])
    parser.add_argument("--shapes", choices=MOE_SHAPES, default="default")
    parser.add_argument("--fused", action="store_true", help="ours are those of kernels=fused")
    options = parser.parse_args()
    tune_quickly()
    # Training hands over to autograd's thread once a micro-batch, not once a layer.
    torch.autograd.set_multithreading_enabled(False)
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e9:.2f} TB/s, {rate / 1e9:.0f} TFLOP/s in bf16")
    if "moe" in options.parts:
        header = "model, experts, K, tokens, MaxVio, ours ms, Liger ms, grouped_mm ms, speed-up, roofline ms"
        rows = (moe_row(*shape, options.fused) for shape in MOE_SHAPES[options.shapes])
        print_table("MoE layer", [*header.split(", "), "of roofline", "peak GiB"], rows)
    if {"router", "heads"} & set(options.parts):
        from megatron.core import parallel_state

        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    if "router" in options.parts:
        header = "hidden, K, tokens, ours ms, Megatron ms, speed-up, roofline ms, peak GiB"
        shapes = [(1024, 3, 4096), (1024, 3, 16384), (1024, 10, 65536), (2048, 10, 16384), (1536, 6, 10000)]
        print_table(
            "Router and counting, 768 experts", header.split(", "), itertools.starmap(router_row, shapes)
        )
    if "heads" in options.parts:
        header = "hidden, tokens, ours ms, Megatron ms, Liger ms, speed-up, roofline ms, peak GiB"
        shapes = [(1024, 4096), (1024, 16384), (2048, 8192), (1536, 10000)]
        shapes += [(1024, 65536)] * (options.shapes == "all")
        rows = (heads_row(*shape, options.fused) for shape in shapes)
        print_table("LM and MTP heads with their loss", header.split(", "), rows)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
