"""What the launcher tests share."""

import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TORCHRUN, SUBMIT = ROOT / "scripts/torchrun.sh", ROOT / "scripts/slurm/submit.sh"
#: A file name that breaks any script that forgets a pair of quotes.
AWKWARD = """it's a "run" $HOME `id` 100%j é"""
#: Saved as megatron_patches.py in the working folder, it stands in for the package.
SLOW_RANK = """
import pathlib, signal, sys, time
pathlib.Path("importing").touch()
while not pathlib.Path("go").exists():
    time.sleep(0.05)
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
while not asked:
    time.sleep(0.05)
time.sleep(32)  # a save that outlasts torchrun's and Slurm's 30 s
pathlib.Path("saved").write_text(repr(sys.argv[1:]))
sys.exit(0)
"""


def until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Never happened: {what() if callable(what) else what}"
        time.sleep(0.1)
    return result


def recorded_bytes(run):
    return (run / "steps.bin").stat().st_size if (run / "steps.bin").exists() else 0


def saved_step(run):
    return int((run / "checkpoints/latest_checkpointed_iteration.txt").read_text())


def program(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    path.chmod(0o755)
    return path
