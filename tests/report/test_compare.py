import csv
import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from megatron_patches.cli import app
from megatron_patches.errors import UserError
from megatron_patches.metrics.thinning import bucket_means, kept_indices
from megatron_patches.report.command import compare_runs
from megatron_patches.report.comparison import COLOURS, Comparison
from tests.report.made_up import write_run


def ramp(steps, scale=1.0):
    """At step s: s and 3s in the backbone, and 10s in MTP."""
    return np.arange(1, steps + 1)[:, None] * np.array([1, 3, 10]) * scale


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(*runs, format="text", plot=None):
        compare_runs(runs, tmp_path / "report.html", format, plot)
        return capsys.readouterr()

    return compare


def rows(printed):
    return list(csv.DictReader(io.StringIO(printed.out)))


def page_data(tmp_path):
    page = (tmp_path / "report.html").read_text()
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


@pytest.mark.parametrize(("steps", "final"), [(5, 1), (100, 10), (1999, 199), (2000, 1000), (30_000, 1000)])
def test_the_table_has_the_papers_figures(tmp_path, compare, steps, final):
    run = write_run(tmp_path / "a", ramp(steps), lm_loss=np.arange(1, steps + 1), minvio=[0.2, 0.4, 0.9])
    (row,) = rows(compare(run, format="csv"))
    middle, late = (steps + 1) / 2, steps - (final - 1) / 2
    expected = {"seeds": 1, "first_step": 1, "last_step": steps, "final_steps": final, "lm_loss_final": late}
    for part, worst, mean, minvio in (("backbone", 3, 2, 0.3), ("mtp", 10, 10, 0.9)):
        expected |= {f"{part}_maxvio_worst": worst * steps, f"{part}_maxvio_avg": mean * middle}
        expected |= {f"{part}_maxvio_final": mean * late, "maxvio_floor": 0.25}
        expected |= {f"{part}_minvio_avg": minvio, f"{part}_minvio_final": minvio}
    assert (row.pop("run"), row.pop("balancer")) == ("a", "id")
    assert {key: float(value) for key, value in row.items()} == pytest.approx(expected)
    for format in ("text", "markdown"):
        printed = compare(run, format=format).out
        assert f"last {final:,}" in printed and f"{2 * late:.3f}" in printed


def test_a_skipped_step_does_not_spoil_the_loss(tmp_path, compare):
    run = write_run(tmp_path / "a", ramp(20), lm_loss=[3] * 19 + [np.nan], skipped=[False] * 19 + [True])
    assert rows(compare(run, format="csv"))[0]["lm_loss_final"] == "3"


def test_runs_are_compared_on_their_common_window(tmp_path, compare):
    long = write_run(tmp_path / "long", ramp(100))
    late = write_run(tmp_path / "late", ramp(40), "sign", first=21, finished=False)
    printed = compare(long, late, format="csv")
    assert [row["backbone_maxvio_worst"] for row in rows(printed)] == ["180", "120"]
    assert rows(printed)[0]["backbone_maxvio_avg"] == "81"
    for text in (printed.err, (tmp_path / "report.html").read_text()):
        assert "common window, steps 21 to 60" in text and "stopped early: late." in text


def test_a_half_written_record_of_a_running_job_is_left_out(tmp_path, compare):
    run = write_run(tmp_path / "a", ramp(10), finished=False)
    (run / "steps.bin").write_bytes((run / "steps.bin").read_bytes()[:-9])
    assert rows(compare(run, format="csv"))[0]["last_step"] == "9"


def test_seeds_of_one_setting_give_a_median_and_range(tmp_path, compare):
    seeds = [write_run(tmp_path / f"id-{n}", ramp(10, n), seed=n) for n in (1, 2, 7)]
    other = write_run(tmp_path / "hot", ramp(10), seed=3, settings={"megatron.lr": 0.01})
    group, alone = rows(compare(*seeds, other, format="csv"))
    assert (group["run"], group["seeds"], alone["run"], alone["seeds"]) == ("id-*", "3", "hot", "1")
    assert [group[f"backbone_maxvio_worst{end}"] for end in ("", "_min", "_max")] == ["60", "30", "210"]
    curve = page_data(tmp_path)["charts"][0]["series"][0]["backbone"]
    assert [curve[key][-1] for key in ("x", "y", "low", "high")] == [10, 40, 20, 140]
    printed = compare(*seeds, other).out
    assert "30.00-210.00" in printed and "also differ in megatron.lr, megatron.seed." in printed
    assert "60.00 (30.00-210.00)" in compare(*seeds, format="markdown").out


def test_a_repeat_is_not_a_seed_and_a_folder_counts_once(tmp_path):
    a, b = (write_run(tmp_path / name / "id", ramp(3)) for name in "ab")
    settings = Comparison([a, b, a / ".." / "id"]).settings
    assert [setting.name for setting in settings] == ["a/id", "b/id"]
    assert settings[0].colour == COLOURS["id"] != settings[1].colour


def test_models_of_different_shapes_share_a_report(tmp_path, compare):
    plain = write_run(tmp_path / "plain", ramp(10), mtp=0, settings={"data": "other"})
    printed = compare(plain, write_run(tmp_path / "mtp", ramp(10)), format="csv")
    assert [row["mtp_maxvio_worst"] for row in rows(printed)] == ["", "100"]
    assert "losses cannot be compared" in printed.err
    assert page_data(tmp_path)["profiles"]["routers"] == ["layer 1", "layer 2", "layer 3", "MTP 1"]
    assert "MTP" not in compare(plain).out


def test_markdown_prints_only_the_table(tmp_path, compare):
    printed = compare(write_run(tmp_path / "a|*b*", ramp(3), "aux_loss", finished=False), format="markdown")
    lines = printed.out.splitlines()
    assert len(lines) == 3 and len({len(re.split(r"(?<!\\)\|", line)) for line in lines}) == 1
    assert lines[2].startswith(r"| a\|\*b\* | aux_loss |") and "Report: " in printed.err


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("@a", "'@a"),
        ('a,"b"', 'a,"b"'),
        ("a\n\x1b[2J", r"a\n\x1b[2J"),
        ("é\udcff", r"é\udcff"),
    ],
)
def test_a_name_stays_text_in_csv(tmp_path, compare, name, cell):
    assert rows(compare(write_run(tmp_path / name, ramp(3)), format="csv"))[0]["run"] == cell


def test_a_long_curve_keeps_its_peak_at_its_step(tmp_path, compare):
    maxvio = np.random.default_rng(0).uniform(0.5, 1, (50_000, 3))
    maxvio[31_336, 1] = 211.19
    compare(write_run(tmp_path / "a", maxvio))
    curve = page_data(tmp_path)["charts"][1]["series"][0]["backbone"]
    assert len(curve["x"]) < 1300 and max(zip(curve["y"], curve["x"], strict=True)) == (211.19, 31_337)


@given(arrays(float, st.integers(1, 200), elements=st.floats(-9, 9)), st.integers(1, 20))
def test_thinning_keeps_an_extreme_as_high_and_as_low_near_every_point(values, buckets):
    kept, width = kept_indices(values, values, values, buckets), -(-len(values) // buckets)
    assert len(kept) <= 2 * buckets + 2 and (kept[0], kept[-1]) == (0, len(values) - 1)
    for index, value in enumerate(values):
        near = values[kept[np.abs(kept - index) < width]]
        assert near.min() <= value <= near.max()
    means = [values[start : start + width].mean() for start in range(0, len(values), width)]
    assert bucket_means(values, buckets) == pytest.approx(means)


@pytest.mark.parametrize(("name", "start"), [("plot.png", b"\x89PNG"), ("plot.svg", b"<?xml")])
def test_its_own_files_are_replaced(tmp_path, compare, name, start):
    run, plot = write_run(tmp_path / r"_$\bad{$", ramp(1300)), tmp_path / "new" / name
    for _ in range(2):
        compare(run, plot=plot)
    assert plot.read_bytes().startswith(start)


@pytest.mark.parametrize("name", ["report.html", "plot.png"])
def test_other_files_are_never_overwritten(tmp_path, compare, name):
    (tmp_path / name).write_text("my notes")
    with pytest.raises(UserError, match=f"{name} exists"):
        compare(write_run(tmp_path / "a", ramp(3)), plot=tmp_path / "plot.png")
    assert (tmp_path / name).read_text() == "my notes"


def test_bad_input_is_refused_by_name(tmp_path, compare):
    early, late = write_run(tmp_path / "early", ramp(3)), write_run(tmp_path / "late", ramp(3), first=9)
    empty = write_run(tmp_path / "empty", ramp(0))
    for runs, message in (
        ([early, late], "no step in common: early: 1 to 3; late: 9 to 11"),
        ([early, empty], "empty has not finished a step"),
        ([tmp_path / "typo"], "typo is not a run folder"),
    ):
        with pytest.raises(UserError, match=message):
            compare(*runs)
    with pytest.raises(UserError, match="must end in"):
        compare(early, plot=tmp_path / "plot.doc")
    assert not (tmp_path / "report.html").exists()


def test_the_report_is_written_when_nobody_reads_the_table(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "megatron_patches", "compare", write_run(tmp_path / "a", ramp(3))]
    subprocess.run(command, cwd=tmp_path, stdout=writer)
    os.close(writer)
    assert page_data(tmp_path)["window"] == [1, 3]


def test_help_and_compare_import_no_torch(tmp_path):
    run = write_run(tmp_path / "a", ramp(3))
    names = (command.name or command.callback.__name__ for command in app.registered_commands)
    calls = [["--help"], *([name, "--help"] for name in names)]
    calls.append(["compare", str(run), "--plot", "plot.png"])
    script = (
        "import sys, megatron_patches.demo; from megatron_patches.cli import app\n"
        f"for call in {calls!r}: app(call, standalone_mode=False)\n"
        "print({'torch', 'megatron', 'wandb'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("plot.png\nset()\n"), done.stdout + done.stderr
