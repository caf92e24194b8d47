"""Write the .tar.xz files. Run it from an empty folder, with PYTHONPATH set to a checkout of commit 6cd624e.

0.2.0.tar.xz holds two prepared folders and runs that stopped after step 3 of 12, in their third epoch or
later by the end. `NAME.json` has the samples and losses of the same run when it is not stopped.
0.2.0-ignored.tar.xz holds the first run again, with flags that had no effect in that release.
"""

import json
import random
import shutil
import tarfile
from pathlib import Path

from megatron_patches import load_run
from megatron_patches.data.prepare import prepare
from tests.data.test_selection import Batches
from tests.training.nano import train

SMALL = [
    f"megatron.{name}=8" for name in ("hidden_size", "ffn_hidden_size", "moe_ffn_hidden_size", "kv_channels")
]
FLAGS = (*SMALL, "megatron.train_iters=12", "megatron.save_interval=12", "megatron.split=80,20,0")
RUNS = {"single": ("data=a",), "blend": ("data=[0.7, a, 0.3, b]", "balancer=adaptive")}
IGNORED = ("rampup_batch_size=[2,2,8]", "attn_logit_softcapping=0.1", "make_vocab_size_divisible_by=100")


def stopped(name, *flags):
    train(name, *FLAGS, *flags, "megatron.exit_interval=3").ok()
    shutil.rmtree(f"{name}/logs")
    Path(name, "lock").write_text("")


def with_ignored_flags():
    stopped("ignored", "data=a", *(f"megatron.{flag}" for flag in IGNORED))
    with tarfile.open("0.2.0-ignored.tar.xz", "w:xz") as archive:
        archive.add("ignored")


def main():
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefgh", k=chance.randint(1, 6))) for _ in range(400)]
    for name in "ab":
        lines = (json.dumps({"text": " ".join(chance.choices(words, k=15))}) for _ in range(20))
        Path(f"{name}.jsonl").write_text("\n".join(lines))
        prepare([Path(f"{name}.jsonl")], Path(name), "a" if name == "b" else None, vocab_size=512)
    for name, flags in RUNS.items():
        rows = train("whole", *FLAGS, *flags, probe=Batches()).ok().results[0]
        whole = {"rows": rows, "lm_loss": load_run("whole").lm_loss.tolist()}
        Path(f"{name}.json").write_text(json.dumps(whole))
        shutil.rmtree("whole")
        stopped(name, *flags)
    with tarfile.open("0.2.0.tar.xz", "w:xz") as archive:
        for path in ("a", "b", *RUNS, *(f"{name}.json" for name in RUNS)):
            archive.add(path)


if __name__ == "__main__":
    main()
    with_ignored_flags()
