"""Run one micro-batch of a config, forward and backward, as rank 0 of its expert-parallel group."""

import gc
import sys

import torch

from benchmarks.budget import h100
from benchmarks.budget.inductor import counting_backend
from benchmarks.budget.tally import Tally

#: By the name of a module's class, or of one of its bases. The innermost module counts.
PARTS = {
    "GatedConnection": "gated residual",
    "StreamReader": "gated residual",
    "GatedDeltaNet": "Gated DeltaNet",
    "SelfAttention": "attention",
    "MoELayer": "MoE layer",
    "SharedExpertMLP": "shared expert",
}
HEADS = "heads and loss"


def trace(arguments, tree=None):
    """The counts of each part, each part's kernels by name, and the micro-batch's tokens."""
    if tree:
        sys.path.insert(0, str(tree.resolve()))
    from megatron_patches.train.whole_model import quietly

    tally = Tally(assignments=0)
    with quietly():
        model, args = _build(arguments, tally)
    shape = args.micro_batch_size, args.seq_length
    tally.assignments = shape[0] * shape[1] * args.moe_router_topk
    tokens, mask = torch.zeros(shape, dtype=torch.int64, device="meta"), torch.ones(shape, device="meta")
    breaks = torch._dynamo.utils.counters["graph_break"]
    torch.compiler.set_stance("default", force_backend=counting_backend(tally))
    with tally:
        loss = model(tokens, tokens, None, labels=tokens, loss_mask=mask)
        gc.collect()
        tally.note_saved()
        (loss * mask).sum().backward()
    parts = {part: dict(counts) for part, counts in tally.parts.items()}
    return {"parts": parts, "kernels": tally.kernels, "tokens": tokens.numel(), "breaks": dict(breaks)}


def _build(arguments, tally):
    from megatron_patches.compat import no_gpu

    for library in ("transformer_engine", "apex", "amp_C", "flash_qla", "tilelang"):
        sys.modules[library] = None
    sys.modules["fla"] = None  # until there seems to be a GPU: fla looks when it is imported
    no_gpu.run_without_gpu("meta")
    del sys.modules["fla"]
    h100.pretend(tally)

    from megatron.training import get_args

    from megatron_patches.config import load_config
    from megatron_patches.hardware import Hardware
    from megatron_patches.integrations.megatron_routers import find_routers
    from megatron_patches.train.adapt import adapt_megatron
    from megatron_patches.train.whole_model import build_model

    hardware, config = Hardware(gpu="H100", fla=True), load_config(arguments[0], arguments[1:])
    adapt_megatron(hardware)
    model = build_model(config, hardware, ranks=int(config.megatron.get("expert_model_parallel_size", 1)))
    model.to("meta", get_args().params_dtype)
    for counter in find_routers([model]):
        counter.phase.training = True
    for parameter in model.parameters():
        parameter.main_grad = torch.empty_like(parameter, dtype=torch.float32)
        parameter.grad_added_to_main_grad = False
        parameter.register_post_accumulate_grad_hook(_accumulate)
    for module in model.modules():
        if part := next((PARTS[c.__name__] for c in type(module).__mro__ if c.__name__ in PARTS), None):
            tally.watch(module, part)
    model.compute_language_model_loss = tally.within(HEADS, model.compute_language_model_loss)
    tally.watch(model.output_layer, HEADS)
    return model, get_args()


def _accumulate(parameter):
    """What Megatron's gradient hook does."""
    if parameter.grad is not None and not parameter.grad_added_to_main_grad:
        parameter.main_grad.add_(parameter.grad)
    parameter.grad = None
