"""Time the gated residual, Gated DeltaNet and attention, under `kernels: auto` and `kernels: fused`.

python -m benchmarks.sublayers [CONFIG] [KEY=VALUE]...     # by default small-top3

Each is a forward and a backward pass of one micro-batch, with projections and gradient accumulation.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils.benchmark import Timer

from benchmarks.gpu import accumulate, print_table, tune_quickly

#: One layer of each kind, on one rank. The experts and the vocabulary are not timed.
TWO_LAYERS = {
    **{"num_layers": 2, "linear_attention_freq": 2, "num_experts": 16, "padded_vocab_size": 1024},
    **{"expert_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "mtp_num_layers": "null"},
    **{"decoder_first_pipeline_num_layers": "null", "decoder_last_pipeline_num_layers": "null"},
}


def milliseconds(name, overrides):
    from megatron_patches.config import load_config
    from megatron_patches.hardware import choose_hardware
    from megatron_patches.train.adapt import adapt_megatron
    from megatron_patches.train.whole_model import build_model, quietly

    config = load_config(
        name, [*(f"megatron.{key}={value}" for key, value in TWO_LAYERS.items()), *overrides]
    )
    hardware = choose_hardware(config.device)
    with quietly():
        adapt_megatron(hardware)
        model = build_model(config, hardware)
    from megatron.training import get_args

    tune_quickly()
    args, (first, second) = get_args(), model.decoder.layers
    for weight in model.to(args.params_dtype).parameters():
        weight.data.normal_(std=0.02)
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        weight.grad_added_to_main_grad = False
    angles = model.rotary_pos_emb(args.seq_length)

    def residual(streams):
        x, state = first.residual_read_mlp(streams)
        return first.residual_write_mlp((x, None), state=state, dropout_probability=0.0, training=True)

    def timed(module, forward, width):
        x = weight.new_empty(args.seq_length, args.micro_batch_size, width).normal_().requires_grad_()

        def work():
            x.grad = None
            forward(x).backward(x.detach())
            accumulate(*module.parameters())

        work()  # compiles
        return 1e3 * Timer("work()", globals={"work": work}).blocked_autorange().median

    linear, full, hidden = first.self_attention, second.self_attention, args.hidden_size
    times = {
        "Gated DeltaNet": timed(linear, lambda x: linear(x, None)[0], hidden),
        "attention": timed(full, lambda x: full(x, None, rotary_pos_emb=angles)[0], hidden),
    }
    if model.gated_residual:
        read = first.residual_read_mlp
        times["gated residual"] = timed(read, residual, read.residual_stream_hidden_size)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", default="small-top3")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    # Megatron keeps its settings in globals, so each job needs a process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        auto, fused = (
            pool.submit(milliseconds, options.config, [*options.overrides, f"kernels={kernels}"]).result()
            for kernels in ("auto", "fused")
        )
    rows = [(part, auto[part], fused[part], auto[part] / fused[part]) for part in auto]
    print_table(options.config, ["Part", "`auto`, ms", "`fused`, ms", "Speed-up"], rows)


if __name__ == "__main__":
    main()
