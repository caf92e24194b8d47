"""submit.sh and train.sbatch against stand-ins for Slurm's commands. test_slurm.py uses the real ones."""

import os
import re
import subprocess
import sys

import pytest

from megatron_patches.config import load_config
from tests.cluster.support import AWKWARD, SUBMIT, program

_RECORD = """#!/usr/bin/env bash
{ flock 9; printf '%s\\0' "$(basename "$0")" "$@" >&9; echo >&9; } 9>>"$CALLS"
"""
_STAND_INS = {
    # Runs the job at once, and again for as long as it requeues itself.
    "sbatch": """
while [[ $1 == -* ]]; do shift; done
export SLURM_JOB_ID=12345 SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST='gpu[7-8]'
for count in {0..9}; do
    rm -f requeued timeout
    SLURM_RESTART_COUNT=$count bash "$@" >>job.log
    echo "status $?" >>job.log
    [[ -e requeued ]] || break
done
echo '12345;cluster'
""",
    "scontrol": """
case $1-$2 in
    show-hostnames) [[ $3 == *7-8* ]] && printf 'gpu7\\ngpu8\\n' || tr , '\\n' <<<"$3" ;;
    show-job) echo "   JobState=COMPLETING Reason=$([[ -e timeout ]] && echo TimeLimit || echo None) A=1"
        echo "   Partition=batch ReqNodeList=(null) ExcNodeList=gpu1" ;;
    requeue-*) touch requeued ;;
esac
""",
    "sinfo": "printf '%s\\n' $NODES",
    # Each job of a run takes the next word of PLOT.
    "srun": """
run=${*: -1} && run=${run#run.dir=} && plot=($PLOT)
[[ $IDBAL_NOTES_DIR ]] || exit 1
mkdir -p "$run/checkpoints"
note() { printf 'gpu8\\nthe %s cause\\n' "$1" >"$IDBAL_NOTES_DIR/$1.$2"; }
save() { echo $((SLURM_RESTART_COUNT + 1)) >"$run/checkpoints/latest_checkpointed_iteration.txt"; }
case ${plot[$SLURM_RESTART_COUNT]} in
    save) save ;;
    finish) save && touch "$run/finished" ;;
    fail) save && note permanent 9 && note network 0 && rm "$IDBAL_NOTES_DIR/may-requeue" && exit 3 ;;
    fault) save && note node 9 && note network 0 && exit 1 ;;
    crash) note node 9 && exit 1 ;;
    vanish) exit 137 ;;
    no-program) exit 127 ;;
    fall-back) echo 0 >"$run/checkpoints/latest_checkpointed_iteration.txt" && exit 137 ;;
    redo) echo 1 >"$run/checkpoints/latest_checkpointed_iteration.txt" && exit 137 ;;
    cancel) kill -TERM $PPID && save ;;
    overrun) touch timeout && kill -TERM $PPID && until [[ -e requeued ]]; do sleep 0.05; done ;;
esac
""",
    "python": '[[ $* != *balancer=sing* ]] || { echo "Unknown balancer" >&2; exit 1; }',
}


@pytest.fixture
def submit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in _STAND_INS.items():
        program(tmp_path / "bin" / name, _RECORD + source)

    def run(*words, plot="finish", **env):
        env |= {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "CALLS": str(tmp_path / "calls")}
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
    plans = [call[call.index("plan") + 1 :] for call in done.calls["python"] if "plan" in call]
    assert [load_config(plan[0], plan[1:-3]) for plan in plans] == configs
    assert [plan[-3:] for plan in plans] == [["--ready", "--gpus", "16"]] * 4


@pytest.mark.parametrize(
    ("plot", "statuses", "last_words"),
    [
        ("save save finish", [0, 0, 0], "Finished at step 3"),
        ("save fail", [0, 3], "not requeued"),
        ("fault fault fault fault finish", [1, 1, 1, 1, 0], "Finished at step 5"),
        ("crash vanish crash", [1, 137, 1], "saved no step"),
        ("save fall-back redo fall-back", [0, 137, 137, 1], "saved no step"),
        ("no-program", [127], "not requeued"),
        ("overrun finish", [0, 0], "Finished at step 2"),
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


def test_notes_that_cannot_be_removed_do_not_end_the_run(submit, tmp_path):
    program(tmp_path / "bin/rm", '#!/bin/sh\n[ "$1" != -rf ] && exec /bin/rm "$@"')
    submit("tiny", plot="save finish")
    assert "Finished at step 2" in (tmp_path / "job.log").read_text()


def test_the_log_gives_the_true_cause(submit, tmp_path):
    submit("tiny", plot="fault fail")
    log = (tmp_path / "job.log").read_text()
    assert re.findall(r"Failed with status (.*)", log) == ["1. the node cause", "3. the permanent cause"]


@pytest.mark.parametrize(
    ("plot", "nodes", "excluded"),
    [
        ("fault finish", "gpu7 gpu8 gpu9", []),
        ("fault save fault finish", "gpu7 gpu8 gpu9", ["ExcNodeList=gpu1,gpu8"]),
        ("fault fault finish", "gpu1 gpu7 gpu8", []),  # the job would wait for ever
    ],
)
def test_a_node_that_fails_again_is_left_out(submit, plot, nodes, excluded):
    calls = submit("--nodes=2", "tiny", plot=plot, NODES=nodes).calls["scontrol"]
    assert [call[-1] for call in calls if call[0] == "update"] == excluded


def test_a_check_gets_its_options(submit, tmp_path):
    options = ("--timeout", "900", "--scratch", "bin")
    (srun,) = submit("--check", *options, "--container=idbal:1", "tiny").calls["srun"]
    assert srun[srun.index("check") :][:4] == ["check", "tiny", "--timeout=900", f"--scratch={tmp_path}/bin"]
    assert any(word.startswith("--container-mounts") and f",{tmp_path}/bin:" in word for word in srun)


def test_a_check_has_the_runs_nodes_and_image_and_leaves_its_folder_alone(submit, tmp_path):
    done = submit("--check", "--nodes=2", "--container=idbal:1", "tiny", "balancer=sign")
    (sbatch,), (srun,) = done.calls["sbatch"], done.calls["srun"]
    assert {"--nodes=2", "--time=20", "--no-requeue", f"--output={tmp_path}/check-tiny-%j.out"} <= set(sbatch)
    assert done.stdout == f"Job 12345: {tmp_path}/check-tiny-12345.out\n"
    assert srun[-5:] == [
        "check",
        "tiny",
        "balancer=sign",
        "wandb.group=tiny",
        f"run.dir={tmp_path}/runs/tiny",
    ]
    assert "--container-image=idbal:1" in srun and "status 1" in (tmp_path / "job.log").read_text()
    assert not (tmp_path / "runs").exists() and ["requeue", "12345"] not in done.calls["scontrol"]


@pytest.mark.parametrize(
    ("words", "asked"),
    [
        ([], {"--exclusive", "--mem=0"}),
        (["--share-nodes", "--gpus-per-node=2"], {"--cpus-per-task=16", "--mem=192G"}),
        (["--share-nodes", "--sbatch=--mem-per-gpu=1G"], {"--cpus-per-task=64", "--mem-per-gpu=1G"}),
    ],
)
def test_a_job_asks_for_cpus_and_memory(submit, words, asked):
    (sbatch,) = submit(*words, "tiny").calls["sbatch"]
    assert {word for word in sbatch if word.startswith(("--exclusive", "--mem", "--cpus"))} == asked


def test_the_users_variables_beat_the_images(submit):
    own = {"NCCL_DEBUG": "INFO", "TORCH_NCCL_AVOID_RECORD_STREAMS": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    hosts = {"NCCL_HOME": "/opt", "NCCL_VERSION": "2", "CUDA_HOME": "/opt", "LD_LIBRARY_PATH": "/opt"}
    done = submit("--container=idbal:1", "--env", "MINE", "tiny", **own, **hosts)
    (names,) = (
        word.partition("=")[2] for word in done.calls["srun"][0] if word.startswith("--container-env")
    )
    assert {name for name in names.split(",") if not name.startswith("IDBAL_")} == {*own, "MINE"}
    assert done.calls["python"][-1][-4:-2] == ["--image", "idbal:1"]


@pytest.mark.parametrize("name", ["moved/a", "moved/a/config.yaml"])
def test_a_run_goes_on_in_its_own_folder_and_group(submit, tmp_path, name):
    (run := tmp_path / "moved/a").mkdir(parents=True)
    (run / "run.json").write_text("{}")
    (run / "config.yaml").write_text("{extends: tiny, run: {dir: runs/a}, wandb: {group: first}}")
    config = config_of(submit(name).calls["srun"][0])
    assert (config.run.dir, config.wandb.group) == (str(run), "first")
    assert "Add --out" in submit("--seeds=1,2", name).stderr


def test_awkward_text_arrives_as_typed_in_a_container(submit, tmp_path):
    (tmp_path / f"{AWKWARD}.yaml").write_text("extends: tiny")
    (data := tmp_path / "my data").mkdir()
    done = submit("--container=idbal:1", "--mount", "my data", f"{AWKWARD}.yaml", f"wandb.name={AWKWARD}")
    (srun,), run = done.calls["srun"], tmp_path / "runs" / AWKWARD
    config = config_of(srun)
    assert (config.run.dir, config.wandb.name, config.wandb.group) == (str(run), AWKWARD, AWKWARD)
    assert f"--output={run}/slurm-%j.out".replace("100%", "100%%") in done.calls["sbatch"][0]
    (mounts,) = (word.partition("=")[2].split(",") for word in srun if word.startswith("--container-mounts="))
    assert {f"{tmp_path}:{tmp_path}", f"{run}:{run}", f"{data}:{data}"} <= set(mounts)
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
        (["--container", "idbal.sqsh", "tiny"], "idbal.sqsh is not a file"),
        (["--container", "./idbal", "tiny"], "./idbal is not a file"),
        (["--container", "image", "--mount", "gone:/data", "tiny"], "gone does not exist"),
        (["--container", "image", "--mount", "bin:data", "tiny"], "needs an absolute path"),
        (["--container", "image", "--env", "A=1", "tiny"], "takes a variable's name"),
        (["--timeout", "900", "tiny"], "need --check"),
        (["--check", "--scratch", "gone", "tiny"], "gone is not a folder"),
        (["tiny", "--out"], "--out needs a value"),
    ],
)
def test_mistakes_submit_nothing(submit, words, message):
    done = submit(*words)
    assert done.returncode and message in done.stderr and not done.calls["sbatch"]
