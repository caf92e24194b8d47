"""Time and peak memory of `idbal export`, on a bf16 checkpoint with the Small model's 768 experts a layer.

python benchmarks/export.py [--layers 6] [--shards 5GB 2GB]

It trains a thin model with eight experts for one step, then widens the checkpoint's experts to Small's.
Each tensor is one chunk, as without expert parallelism: the worst case. It needs 3.7 GB of disk a layer.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

IDBAL = [sys.executable, "-m", "megatron_patches"]
EXPERTS, HIDDEN, WIDTH = 768, 1024, 384


def widen(checkpoint: Path) -> None:
    import torch
    import torch.distributed.checkpoint as dcp
    import yaml

    from megatron_patches.checkpoint import checksums

    warnings.simplefilter("ignore")  # of a single process, and of overwriting

    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {k: torch.empty(v.size) for k, v in entries.items() if hasattr(v, "size")}
    dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    wide = {
        "experts.experts.linear_fc1.weight": (2 * WIDTH, HIDDEN),
        "experts.experts.linear_fc2.weight": (HIDDEN, WIDTH),
        "router.weight": (HIDDEN,),
        "router.expert_bias": (),
    }
    tensors = {key: tensor.bfloat16() for key, tensor in tensors.items()}
    for ending, shape in wide.items():
        tensor = torch.randn(shape).bfloat16().expand(EXPERTS, *shape).contiguous()
        tensors |= {key: tensor for key in tensors if key.endswith(ending)}
    dcp.save(tensors, checkpoint_id=checkpoint, no_dist=True)
    config = yaml.safe_load((file := checkpoint / "run_config.yaml").read_text())
    config["model"]["transformer"] |= {"num_moe_experts": EXPERTS, "moe_ffn_hidden_size": WIDTH}
    file.write_text(yaml.safe_dump(config))
    checksums.write(checkpoint)


def measure(run: Path, shard: str) -> str:
    out = run.with_name("out")
    command = [*IDBAL, "export", run, "--out", out, "--dtype", "bfloat16", "--max-shard-size", shard]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("idbal export failed.")
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    sizes = [file.stat().st_size / 1e9 for file in out.glob("*.safetensors")]
    shutil.rmtree(out)
    return (
        f"{sum(sizes):5.1f} GB in {len(sizes):2} shards of at most {max(sizes):3.1f} GB {wall:6.1f} s "
        f"{cpu:6.1f} CPU s {usage.ru_maxrss * 1024 / 1e9:5.1f} GB of memory"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="At least 4.")
    parser.add_argument("--shards", nargs="+", default=["5GB", "2GB"])
    args = parser.parse_args()
    flags = {"num_layers": args.layers, "hidden_size": HIDDEN, "num_experts": 8, "mtp_num_layers": "null"}
    flags |= {"train_iters": 1, "global_batch_size": 8, "seq_length": 8, "no_save_optim": True}
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        settings = (f"megatron.{name}={value}" for name, value in flags.items())
        subprocess.run([*IDBAL, "train", "tiny", "device=cpu", f"run.dir={run}", *settings], check=True)
        # In a process of its own: a child would inherit this one's peak memory.
        widening = multiprocessing.Process(target=widen, args=(run / "checkpoints" / "iter_0000001",))
        widening.start()
        widening.join()
        if widening.exitcode:
            sys.exit("The checkpoint could not be widened.")
        for shard in args.shards:
            print(measure(run, shard), flush=True)


if __name__ == "__main__":
    main()
