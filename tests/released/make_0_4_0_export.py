"""Write 0.4.0-export.tar.xz. Run it from the root of a checkout of release 0.4.0, with the file's path."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from tests.export.support import exported, load
from tests.training.nano import train


def main(archive):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive, "w:xz") as tar:
        folder = Path(scratch)
        sizes = ("megatron.num_experts=4", "megatron.moe_router_topk=2")
        train(folder / "run", *sizes, "balancer.ki=0.3").ok()
        model = load(exported(folder / "run", folder / "export", dtype="bf16"), dtype=torch.float32)
        (folder / "logits.json").write_text(json.dumps(model(torch.arange(40)[None]).logits[0, -1].tolist()))
        for name in ("export", "logits.json"):
            tar.add(folder / name, name)


if __name__ == "__main__":
    main(sys.argv[1])
