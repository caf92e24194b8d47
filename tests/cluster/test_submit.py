"""submit.sh and train.sbatch against stand-ins for Slurm's commands. test_slurm.py uses the real ones."""

import os
import subprocess
import sys

import pytest

from megatron_patches.config import load_config
from tests.cluster.support import AWKWARD, SUBMIT, program

_RECORD = """#!/usr/bin/env bash
printf '%s\\0' "$(basename "$0")" "$@" >>"$CALLS"
echo >>"$CALLS"
"""
_STAND_INS = {
    # Runs the job at once, and again for as long as it requeues itself.
    "sbatch": """
while [[ $1 == -* ]]; do shift; done
export SLURM_JOB_ID=12345 SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST='gpu[7-8]'
for count in {0..9}; do
    rm -f requeued
    SLURM_RESTART_COUNT=$count bash "$@" >>job.log
    echo "status $?" >>job.log
    [[ -e requeued ]] || break
done
echo '12345;cluster'
""",
    "scontrol": "if [[ $1 == show ]]; then printf 'gpu7\\ngpu8\\n'; else touch requeued; fi",
    # Each job of a run takes the next word of PLOT.
    "srun": """
run=${*: -1} && run=${run#run.dir=} && plot=($PLOT)
mkdir -p "$run/checkpoints"
save() { echo $((SLURM_RESTART_COUNT + 1)) >"$run/checkpoints/latest_checkpointed_iteration.txt"; }
case ${plot[$SLURM_RESTART_COUNT]} in
    save) save ;;
    finish) save && touch "$run/finished" ;;
    fail) save && exit 3 ;;
    cancel) kill -TERM $PPID && save ;;
esac
""",
    "python": '[[ $* != *balancer=sing* ]] || { echo "Unknown balancer" >&2; exit 1; }',
}


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in _STAND_INS.items():
        program(tmp_path / "bin" / name, _RECORD + source)

    def run(*words, plot="finish"):
        env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CALLS": str(tmp_path / "calls")}
        env |= {"PLOT": plot, "PYTHON": str(tmp_path / "bin/python"), "HOME": str(tmp_path)}
        (tmp_path / "calls").touch()
        done = subprocess.run([SUBMIT, *words], env=env, cwd=tmp_path, capture_output=True, text=True)
        lines = [line.split("\0")[:-1] for line in (tmp_path / "calls").read_text().splitlines()]
        done.calls = {name: [line[1:] for line in lines if line[0] == name] for name in _STAND_INS}
        return done

    return run


def config_of(srun_call):
    source, *overrides = srun_call[srun_call.index("train") + 1 :]
    return load_config(source, overrides)


def test_balancers_and_seeds_are_separate_runs_of_one_group(submit, tmp_path):
    done = submit("--nodes", "2", "--balancers", "id,sign", "--seeds=1,2", "tiny", "wandb.project=moe")
    configs = [config_of(call) for call in done.calls["srun"]]
    assert [(c.balancer.name, c.megatron["seed"], c.run.dir, c.wandb.group) for c in configs] == [
        (balancer, seed, str(tmp_path / f"runs/tiny/{balancer}-seed{seed}"), "tiny")
        for balancer in ("id", "sign")
        for seed in "12"
    ]
    assert done.stdout.splitlines() == [f"Job 12345: {config.run.dir}" for config in configs]
    assert {"--nodes=2", "--gpus-per-node=8", "--signal=URG@600"} <= set(done.calls["sbatch"][0])
    assert "--nodes 2 --ranks-per-node 8 --head gpu7:22345" in " ".join(done.calls["srun"][0])
    assert [call[-2:] for call in done.calls["python"] if "plan" in call] == [["--gpus", "16"]] * 2


@pytest.mark.parametrize(
    ("plot", "statuses", "last_words"),
    [
        ("save save finish", [0, 0, 0], "Finished at step 3"),
        ("save fail", [0, 3], "not requeued"),
        ("cancel", [0], "Slurm ended the job"),
        ("idle idle save idle idle idle", [0, 0, 0, 0, 0, 1], "saved no step"),
    ],
)
def test_a_job_requeues_only_while_it_gets_on_and_steps_remain(submit, tmp_path, plot, statuses, last_words):
    done = submit("tiny", plot=plot)
    log = (tmp_path / "job.log").read_text().splitlines()
    assert [int(line.split()[1]) for line in log if line.startswith("status")] == statuses
    assert last_words in log[-2]
    assert done.calls["scontrol"].count(["requeue", "12345"]) == len(statuses) - 1


def test_awkward_text_arrives_as_typed_in_a_container(submit, tmp_path):
    (tmp_path / f"{AWKWARD}.yaml").write_text("extends: tiny")
    done = submit("--container=idbal:1", "--mount", "/my data", f"{AWKWARD}.yaml", f"wandb.name={AWKWARD}")
    (srun,), run = done.calls["srun"], tmp_path / "runs" / AWKWARD
    config = config_of(srun)
    assert (config.run.dir, config.wandb.name, config.wandb.group) == (str(run), AWKWARD, AWKWARD)
    assert f"--output={run}/slurm-%j.out".replace("100%", "100%%") in done.calls["sbatch"][0]
    (mounts,) = (word.partition("=")[2].split(",") for word in srun if word.startswith("--container-mounts="))
    assert {f"{tmp_path}:{tmp_path}", f"{run}:{run}", "/my data:/my data"} <= set(mounts)
    assert {"--container-image=idbal:1", f"--container-workdir={tmp_path}"} <= set(srun)


def test_a_dry_run_prints_a_command_that_does_the_same(submit, tmp_path):
    printed = submit("--dry-run", "--no-check", "tiny", f"run.dir={AWKWARD}")
    assert not any(printed.calls.values()) and not (tmp_path / AWKWARD).exists()
    echo = f"sbatch() {{ {sys.executable} -c 'import sys; print(sys.argv[1:])' \"$@\"; }}; {printed.stdout}"
    shown = subprocess.run(["bash", "-c", echo], capture_output=True, text=True).stdout
    assert shown == f"{submit('tiny', f'run.dir={AWKWARD}').calls['sbatch'][0]}\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no config"),
        (["--balancers", "id,sing", "tiny"], "Unknown balancer"),
        (["--balancers", "id,id", "tiny"], "'id' is listed twice"),
        (["--balancers", "../x", "tiny"], "takes names"),
        (["--balancers", "id", "tiny", "balancer=sign"], "contradicts --balancers"),
        (["--seeds", "1,x", "tiny"], "--seeds takes whole numbers"),
        (["--nodes", "0", "tiny"], "--nodes takes whole numbers"),
        (["--time", "00:10:00", "tiny"], "longer than --save-seconds"),
        (["--partition", "batch", "tiny"], "--sbatch=OPTION"),
        (["--container", "image", "--out", "a,b", "tiny"], "cannot mount"),
        (["tiny", "--out"], "--out needs a value"),
    ],
)
def test_mistakes_submit_nothing(submit, words, message):
    done = submit(*words)
    assert done.returncode and message in done.stderr and not done.calls["sbatch"]
