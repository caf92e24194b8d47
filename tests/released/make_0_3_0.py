"""Write 0.3.0.tar.xz. Run it from an empty folder, with PYTHONPATH set to a checkout of commit 6825d6b.

It holds a prepared folder, and a run in its default folder that two ranks have stopped after step 3 of 6.
`losses.json` has the losses of the same run when it is not stopped.
"""

import json
import os
import shutil
import tarfile
from pathlib import Path

from megatron_patches import load_run
from megatron_patches.data.prepare import prepare
from tests.support.ranks import on_ranks
from tests.support.training import EP, _train
from tests.training.nano import NANO

_SIZES = ("hidden_size", "ffn_hidden_size", "moe_ffn_hidden_size", "kv_channels")
_SWITCHES = ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
FLAGS = (
    *("data=corpus", "device=cpu", EP, "megatron.train_iters=6", "megatron.save_interval=6"),
    *(f"megatron.{name}=8" for name in _SIZES),
    *(f"megatron.{name}=true" for name in _SWITCHES),
)


def train_in(folder, *overrides):
    os.chdir(folder)
    _train(NANO, [*FLAGS, *overrides], None)


def main():
    lines = (json.dumps({"text": " ".join(str(n * m) for m in range(20))}) for n in range(100))
    Path("corpus.jsonl").write_text("\n".join(lines))
    prepare(["corpus.jsonl"], Path("corpus"), None, vocab_size=512)
    on_ranks(train_in, Path.cwd(), "run.dir=whole", ranks=2).ok()
    Path("losses.json").write_text(json.dumps(load_run("whole").lm_loss.tolist()))
    on_ranks(train_in, Path.cwd(), "megatron.exit_interval=3", ranks=2).ok()
    (run,) = Path("runs").iterdir()
    shutil.rmtree(run / "logs")
    (run / "lock").write_text("")
    with tarfile.open("0.3.0.tar.xz", "w:xz") as archive:
        for path in ("corpus", "runs", "losses.json"):
            archive.add(path)


if __name__ == "__main__":
    main()
