import contextlib
import io
import os
import re
import termios

import numpy as np
import pytest

from megatron_patches import load_run
from megatron_patches.loggers.console import Progress
from megatron_patches.metrics.alarms import Alarm
from tests.report.made_up import write_run
from tests.support.ranks import on_ranks
from tests.support.training import MICRO, train

LINE = r"step (\d+)/4  loss (\S+)  MaxVio (\S+) \(floor (\S+)\)  [\d,]+ tokens/s  \d+m\d\ds left"


class Terminal:
    def __init__(self, columns):
        self.screen, self.device = os.openpty()
        termios.tcsetwinsize(self.device, (24, columns))
        self.path = os.ttyname(self.device)

    def read(self):
        os.close(self.device)
        shown = b""
        with contextlib.suppress(OSError):  # the end of a terminal's output
            while chunk := os.read(self.screen, 4096):
                shown += chunk
        os.close(self.screen)
        return shown.decode().replace("\r\n", "\n")


def train_on_terminal(path, folder):
    from megatron_patches.config import load_config
    from megatron_patches.train import launch

    os.dup2(os.open(path, os.O_WRONLY | os.O_NOCTTY), 1)
    launch.train(load_config(MICRO, [f"run.dir={folder}", "device=cpu"]))


def test_a_terminal_gets_one_line_that_rewrites_itself(tmp_path):
    terminal = Terminal(columns=120)
    assert on_ranks(train_on_terminal, terminal.path, tmp_path, env={"TERM": "xterm"}).ok().output == ""
    *_, start, data, progress, end = terminal.read().removesuffix("\n").split("\n")
    assert "balancer id" in start and " epochs of " in data and end.startswith("Finished at step 4")
    shown = [re.fullmatch(LINE + r"\x1b\[K", line).groups() for line in progress.split("\r")[1:]]
    run = load_run(tmp_path)
    expected = np.transpose([run.steps, run.lm_loss, run.maxvio[:, :4].mean(1), run.maxvio_floor])
    np.testing.assert_allclose(np.array(shown, float), expected, atol=0.0051)


def test_a_file_gets_plain_lines_and_megatrons_output_goes_to_the_log(tmp_path):
    output = train(tmp_path).ok().output
    steps = [step for step, *_ in re.findall(f"^{LINE}$", output, re.M)]
    assert (steps[0], steps[-1]) == ("1", "4") and len(output.splitlines()) <= len(steps) + 3
    assert "\x1b" not in output
    assert len((tmp_path / "logs" / "rank0.log").read_text().splitlines()) > 500


def follow(stream, tmp_path, steps, seconds=2):
    signals = {"assignments": 4_200_000, "step_seconds": seconds, "lm_loss": 1.7426, "maxvio_floor": 0.03}
    run = load_run(write_run(tmp_path / "run", [[0.6, 0.8, 30]] * steps, first=10_000, **signals))
    progress = Progress(stream, 30_000)
    progress.start(run.info, run.records[:0])
    for step in range(steps):
        progress.step(run.records[step : step + 1], None)
    return progress


@pytest.mark.parametrize(
    ("seconds", "ending"),
    [
        (0.1, "42.00M tokens/s  33m20s left"),
        (2, "2.10M tokens/s  11h06m left"),
        (10, "420,000 tokens/s  2d07h left"),
    ],
)
def test_speed_and_time_left(tmp_path, seconds, ending):
    stream = io.StringIO()
    follow(stream, tmp_path, 1, seconds)
    assert stream.getvalue() == f"step 10000/30000  loss 1.743  MaxVio 0.70 (floor 0.03)  {ending}\n"


@pytest.mark.parametrize(("columns", "ending"), [(0, "left"), (80, "left"), (30, "M")])
def test_the_line_never_wraps_and_an_alarm_gets_its_own(tmp_path, monkeypatch, columns, ending):
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal(columns)
    with open(terminal.device, "w", closefd=False) as stream:
        follow(stream, tmp_path, 1).alarm(Alarm("collapse", 1, "message"))
    line, rest = terminal.read().removeprefix("\r").split("\x1b[K")
    assert len(line) < (columns or 1000) and line.endswith(ending) and rest == "\nALARM message\n"
