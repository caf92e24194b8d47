"""Time and peak memory of `idbal import` and `idbal export`, as a model grows.

python benchmarks/conversion.py [--experts 32 320] [--shards 100MB 1GB]

The model has DeepSeek-V3's structure in bf16: a dense layer, three with experts of the Small model's size,
and MTP. 32 experts take 0.3 GB, and three copies are on the disk at once. The first two models have the
tests' size and over ten times that, and show what Python and Megatron take.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IDBAL = [sys.executable, "-m", "megatron_patches"]
CONFIG = {
    **{
        "model_type": "deepseek_v3",
        "num_hidden_layers": 4,
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 4,
    },
    **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "max_position_embeddings": 4096},
    **{"num_attention_heads": 8, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16},
    **{"q_lora_rank": 32, "kv_lora_rank": 32, "intermediate_size": 64},
}
TESTS = {"hidden_size": 48, "moe_intermediate_size": 20, "vocab_size": 320, "n_routed_experts": 12}
SMALL = {"hidden_size": 1024, "moe_intermediate_size": 384, "vocab_size": 4096}


def write_model(folder: Path, config: dict) -> None:
    """In one file: the worst case for a reader. Tensors of one shape have the same numbers."""
    import torch
    from safetensors.torch import save_file

    from megatron_patches.model.huggingface import mappings

    mapping = mappings()["deepseek-v3"](config)
    mapping.keep_mtp_layers(1)
    shapes = {name: shape for piece in mapping.pieces() for name, shape in piece.theirs.items()}
    drawn = {shape: torch.randn(shape).bfloat16() for shape in set(shapes.values())}
    folder.mkdir()
    save_file({name: drawn[shape].clone() for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def measure(label: str, *arguments: object) -> None:
    began = time.perf_counter()
    process = subprocess.Popen([*IDBAL, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"idbal {arguments[0]} failed.")
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    print(
        f"  {label:26} {wall:6.1f} s {cpu:6.1f} CPU s {usage.ru_maxrss * 1024 / 1e9:5.2f} GB of memory",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, nargs="*", default=[32, 320])
    parser.add_argument("--shards", nargs="+", default=["100MB", "1GB"])
    args = parser.parse_args()
    for sizes in (
        TESTS,
        TESTS | {"n_routed_experts": 370},
        *(SMALL | {"n_routed_experts": count} for count in args.experts),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            source, base, out = (Path(scratch, name) for name in ("source", "base", "out"))
            # In a process of its own: a child would inherit this one's peak memory.
            writing = multiprocessing.Process(target=write_model, args=(source, CONFIG | sizes))
            writing.start()
            writing.join()
            size = (source / "model.safetensors").stat().st_size
            print(f"{size / 1e6:,.1f} MB, {sizes['n_routed_experts']} experts a layer", flush=True)
            measure("import", "import", source, "--out", base)
            for shard in args.shards[: 1 if size < 1e8 else None]:
                measure(f"export, shards of {shard}", "export", base, "--out", out, "--max-shard-size", shard)
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
