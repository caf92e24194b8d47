"""A run under a real one-node Slurm on loopback: `apt-get install slurmctld slurmd slurm-client munge`."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from megatron_patches import load_run
from megatron_patches.data.prepare import prepare
from tests.cluster.support import AWKWARD, ROOT, SLOW_RANK, SUBMIT, program, recorded_bytes, saved_step, until
from tests.data.conftest import write_jsonl
from tests.data.support import contents
from tests.support.ranks import free_port
from tests.support.training import MICRO, PP

CAN_START = os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged")))
pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not CAN_START, reason="needs Slurm and munge, and root to start them"),
]

ENDLESS = "train_iters: 5000, save_retain_interval: 1000"
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MpiDefault=none
GresTypes=gpu
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=1
PartitionName=low Nodes={host} Default=YES PriorityTier=1 GraceTime=300
PartitionName=high Nodes={host} PriorityTier=2
"""


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as folder:  # short, for the paths of sockets
        home, host = Path(folder), socket.gethostname().partition(".")[0]
        home.chmod(0o755)
        conf = SLURM_CONF.format(home=home, host=host, ports=[free_port(), free_port()])
        (home / "slurm.conf").write_text(conf)
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(64))
        env = os.environ | {"SLURM_CONF": str(home / "slurm.conf"), "PYTHON": sys.executable}

        def run(*command):
            return subprocess.run(command, env=env, cwd=home, capture_output=True, text=True).stdout.strip()

        def start(*command):
            with (home / "log").open("a") as log:
                daemons.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))

        daemons = []
        try:
            files = {"socket": "munge.socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            start("munged", "--foreground", *(f"--{option}={home / name}" for option, name in files.items()))
            until((home / "munge.socket").exists, (home / "log").read_text, 30)
            start("slurmctld", "-D")
            start("slurmd", "-D")
            until(lambda: run("sinfo", "-h", "-plow", "-o%T") == "idle", (home / "log").read_text, 60)
            yield run
            run("scancel", "--user=root")  # this cluster's jobs
            until(lambda: not run("squeue", "-h"), "the end of all jobs", 60)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(60)


class Job:
    def __init__(self, slurm, run, *words, ranks=1):
        options = ["--no-check", f"--gpus-per-node={ranks * (ranks > 1)}", "--time=60", "--out", run]
        options += ["--sbatch=--gpus-per-node=0"] * (ranks > 1)  # several ranks on a node without GPUs
        self.slurm, self.run = slurm, run
        _, number, place = slurm(SUBMIT, *options, *words, "device=cpu").split(maxsplit=2)
        self.id = number.rstrip(":")
        self.log_file = Path(place) if "--check" in words else run / f"slurm-{self.id}.out"

    def process_of(self, rank):
        """The child of this job's torchrun that is that rank."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_ours = f"run.dir={self.run}" in process.cmdline() and process.environ().get("RANK") == str(
                    rank
                )
                if is_ours and "torch.distributed.run" in process.parent().cmdline():
                    return process.pid
        raise AssertionError(self.log())

    def fact(self, name):
        return self.slurm("scontrol", "show", "job", self.id).partition(f" {name}=")[2].split()[0]

    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def wait_until(self, condition):
        until(lambda: condition() or self.fact("JobState") in ("COMPLETED", "FAILED", "CANCELLED"), self.log)
        assert condition(), self.log()

    def wait_for_state(self, state):
        self.wait_until(lambda: self.fact("JobState") == state)

    def wait_for_a_step(self):
        before = recorded_bytes(self.run)
        self.wait_until(lambda: recorded_bytes(self.run) > before)

    def update(self, *changes):
        self.slurm("scontrol", "update", f"JobId={self.id}", *changes)


def test_a_run_goes_on_after_the_time_limit_and_a_preemption_then_ends(slurm, tmp_path):
    run, config = tmp_path / AWKWARD, tmp_path / f"{AWKWARD}.yaml"
    config.write_text(f"extends: {MICRO}\nmegatron: {{train_iters: 5000, eval_iters: 0}}")
    # Slurm signals every process of the step: the data loader's and wandb's too.
    job = Job(slurm, run, config, "megatron.num_workers=2", "wandb.project=test")

    job.wait_for_a_step()
    job.update("TimeLimit=10")  # as long as the warning, which is therefore due
    job.wait_for_state("PENDING")
    first_stop = saved_step(run)
    assert first_stop == load_run(run).steps[-1] and job.fact("Restarts") == "1"
    assert "wandb has failed" not in job.log()

    job.update("TimeLimit=60")
    job.wait_for_a_step()
    slurm("sbatch", "--partition=high", "--wrap=true")
    job.wait_for_state("PENDING")
    assert first_stop < saved_step(run) == load_run(run).steps[-1] and not (run / "finished").exists()

    last = saved_step(run) + 2
    config.write_text(config.read_text().replace("5000", str(last)))
    job.wait_for_state("COMPLETED")
    assert load_run(run).steps.tolist() == list(range(1, last + 1))
    assert job.fact("Restarts") == "2" and f"Finished at step {last}." in job.log().splitlines()[-1]


def test_a_long_save_on_preemption_is_not_cut_short(slurm, tmp_path):
    (tmp_path / "megatron_patches.py").write_text(SLOW_RANK)
    job = Job(slurm, tmp_path, "tiny", f"--sbatch=--chdir={tmp_path}")
    job.wait_until((tmp_path / "importing").exists)
    slurm("sbatch", "--partition=high", "--wrap=true")
    for name in ("go", "finished"):
        (tmp_path / name).touch()
    until(lambda: job.fact("JobState") != "RUNNING", job.log)
    assert (tmp_path / "saved").exists(), job.log()
    slurm("scancel", job.id)


def test_a_failing_job_is_not_requeued(slurm, tmp_path):
    job = Job(slurm, tmp_path / "run", MICRO, "balancer.ki=-1")
    job.wait_for_state("FAILED")
    assert job.fact("Restarts") == "0" and "Failed with status 1. balancer.ki must be" in job.log()


def test_a_nan_is_not_requeued_although_the_other_rank_only_loses_its_peer(slurm, tmp_path):
    job = Job(slurm, tmp_path / "run", MICRO, PP, "megatron.lr=1e30", "megatron.clip_grad=0", ranks=2)
    job.wait_for_state("FAILED")
    assert job.fact("Restarts") == "0" and re.search(
        r"Failed with status 1\. rank \d on .* at step", job.log()
    )


def test_a_run_goes_on_after_a_killed_rank_and_a_hang(slurm, tmp_path):
    run, config = tmp_path / "run", tmp_path / "my.yaml"
    config.write_text(f"extends: {MICRO}\nmegatron: {{{ENDLESS}, eval_iters: 0, save_interval: 2}}")
    job = Job(
        slurm, run, config, "megatron.num_workers=2", "--sbatch=--export=ALL,IDBAL_STALL_SECONDS=20", ranks=2
    )
    saved = 0
    for rank, number, cause in [(1, signal.SIGKILL, "has stopped"), (0, signal.SIGSTOP, "on .* has stalled")]:
        job.wait_until(
            lambda saved=saved: any(run.glob("checkpoints/latest_*.txt")) and saved_step(run) > saved
        )
        os.kill(job.process_of(rank), number)
        job.wait_for_state("PENDING")
        assert re.search(rf"Failed with status \d+\. rank {rank} {cause}", job.log()), job.log()
        saved = saved_step(run)
    config.write_text(config.read_text().replace("5000", str(saved + 6)))
    job.wait_for_state("COMPLETED")
    assert load_run(run).steps.tolist() == list(range(1, saved + 7))
    assert job.fact("Restarts") == "2" and "Stack of rank 0" in job.log()
    assert "might never start without it" in job.log()  # the only node has failed twice


def test_a_node_that_fails_twice_is_excluded(slurm, tmp_path):
    """A stand-in launcher blames its node, and a stand-in `sinfo` knows a spare one."""
    blame = 'printf "%s\\nECC\\n" "$SLURMD_NODENAME" >"$IDBAL_NOTES_DIR/node.0"; exit 1'
    program(tmp_path / "python", f"#!/bin/sh\n{blame}")
    program(tmp_path / "sinfo", "#!/bin/sh\necho spare")
    export = f"--sbatch=--export=ALL,PYTHON={tmp_path}/python,PATH={tmp_path}:{os.environ['PATH']}"
    job = Job(slurm, tmp_path / "run", "tiny", export)
    job.wait_until(lambda: job.fact("ExcNodeList") != "(null)")
    assert job.fact("Restarts") == "2" and f"requeueing without {job.fact('ExcNodeList')}." in job.log()
    slurm("scancel", job.id)


def test_a_save_that_outlasts_the_time_limit_is_requeued(slurm, tmp_path):
    (tmp_path / "megatron_patches.py").write_text(SLOW_RANK)  # without `go`, it never ends
    job = Job(slurm, tmp_path, "tiny", f"--sbatch=--chdir={tmp_path}")
    job.wait_until((tmp_path / "importing").exists)
    job.update("EndTime=now+2")
    job.wait_for_state("PENDING")
    assert job.fact("Restarts") == "1" and "Raise --save-seconds" in job.log()
    slurm("scancel", job.id)


@pytest.mark.parametrize(("words", "state"), [([], "COMPLETED"), (["balancer.ki=-1"], "FAILED")])
def test_a_check_runs_once_and_leaves_no_run_folder(slurm, tmp_path, words, state):
    job = Job(slurm, tmp_path / "run", "--check", MICRO, *words)
    job.wait_for_state(state)
    assert job.fact("Requeue") == "0" and not any(tmp_path.iterdir())
    assert ("balancer.ki must be" if words else "Every check has passed") in job.log()


def test_a_cancelled_job_is_not_requeued(slurm, tmp_path):
    job = Job(slurm, tmp_path / "run", MICRO, "megatron.train_iters=5000")
    job.wait_for_a_step()
    slurm("scancel", job.id)
    job.wait_for_state("CANCELLED")
    assert job.fact("Restarts") == "0" and saved_step(job.run) == load_run(job.run).steps[-1]


def test_an_array_prepares_what_one_process_does_and_goes_on_after_a_bad_record(slurm, tmp_path):
    (raw := tmp_path / f"{AWKWARD} raw").mkdir()
    texts = [f"document {number} " * 300 for number in range(3000)]
    write_jsonl(raw / "a.jsonl", texts)  # several parts, which the tasks share
    write_jsonl(raw / "b.jsonl", texts[:5])
    prepare([raw], tmp_path / "alone", vocab_size=512)
    out, whole = tmp_path / AWKWARD, (raw / "b.jsonl").read_text()

    def submit():
        options = ["--tasks=3", "--cpus=1", "--memory=1M", "--tokenizer", tmp_path / "alone"]
        assert "Array" in slurm(ROOT / "scripts/slurm/prepare.sh", *options, raw, "--out", out)
        until(lambda: not slurm("squeue", "-h"), "the end of the jobs")
        return "".join(path.read_text() for path in tmp_path.glob("*.logs/*"))

    (raw / "b.jsonl").write_text(whole + "{")
    assert "b.jsonl, line 6" in submit() and not out.exists()
    (raw / "b.jsonl").write_text(whole)
    assert "Train on it" in submit() and contents(out) == contents(tmp_path / "alone")
