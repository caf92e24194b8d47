"""The demo with real `idbal train` processes, on a smaller model than its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_patches import load_run
from megatron_patches.demo import run_demo
from megatron_patches.errors import UserError
from tests.support.training import MICRO

BALANCERS = ("sign", "id")


def processes_naming(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent.name] * (f"run.dir={folder}".encode() in path.read_bytes())
        except OSError:
            continue
    return found


def test_ctrl_c_stops_it_and_the_same_call_resumes_and_then_only_reports(tmp_path, capsys):
    config, out = tmp_path / "short.yaml", tmp_path / "demo"
    config.write_text(f"extends: {MICRO}\ndevice: cpu\nmegatron: {{train_iters: 30, eval_iters: 0}}\n")
    script = (
        "import signal, sys; from pathlib import Path; from megatron_patches import demo, local_runner\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); local_runner.PLAIN_LINE_SECONDS = 0\n"
        f"demo.run_demo(Path(sys.argv[1]), sys.argv[2], {BALANCERS[:1]})"
    )
    command = [sys.executable, "-c", script, out, config]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as demo:
        assert any(line.startswith("sign: step ") for line in demo.stdout)
        assert processes_naming(out)
        os.killpg(demo.pid, signal.SIGINT)
        rest = demo.stdout.read()
    assert demo.returncode == 130 and "Traceback" not in rest and processes_naming(out) == []
    stopped_at = load_run(out / "sign").steps[-1]

    run_demo(out, str(config), BALANCERS)
    printed = capsys.readouterr().out
    assert stopped_at == 30 or f"resuming after step {stopped_at}" in printed
    assert [load_run(out / name).info["settings"]["balancer"] for name in BALANCERS] == list(BALANCERS)
    assert "Steps 1 to 30" in printed and f"Report: {out / 'report.html'}" in printed
    assert (out / "maxvio.png").read_bytes().startswith(b"\x89PNG")

    run_demo(out, str(config), BALANCERS)
    assert capsys.readouterr().out == printed[printed.index("Steps 1 to 30") :]


def test_a_failure_shows_its_cause_and_stops_the_other_runs(tmp_path):
    with pytest.raises(UserError, match=r"(?s)The qantile run did not finish.*Did you mean 'quantile'"):
        run_demo(tmp_path, MICRO, ("qantile", "id"))
    assert processes_naming(tmp_path) == [] and not (tmp_path / "report.html").exists()
