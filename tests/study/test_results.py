"""The study's arithmetic, on runs with chosen numbers."""

import re

import numpy as np
import pytest

from megatron_patches import load_run
from megatron_patches.formats import LIMIT
from megatron_patches.runs.store import Table
from megatron_patches.study import report
from megatron_patches.study.results import Results, interval, measure
from tests.report.made_up import write_run


def made_up(folder, backbone, loss=3.0, **signals):
    """Two backbone layers at the given MaxVio in each step, and an MTP module at 100."""
    write_run(folder, [[value, value, 100] for value in backbone], **signals)
    table = Table(folder, "validation", load_run(folder).info["tables"]["validation"])
    table.append({"step": 1, "lm_loss": 9, "maxvio": [1, 3, 100]})
    table.append({"step": len(backbone), "lm_loss": loss, "maxvio": [5, 7, 100]})
    return load_run(folder)


def test_the_measures_leave_mtp_out(tmp_path):
    times = {"step_seconds": [50, 1, 1.3, 1], "look_ahead_seconds": [9, 0, 0.3, 0]}
    run = made_up(tmp_path / "run", [9, 1, 3, 1], maxvio_micro=[2, 4, 100], **times)
    LIMIT.write(run.folder, {"steps": {"3": [1, 2], "4": [2, 1.4]}})
    expected = {"worst": 9, "avg": 3.5, "micro": 3, "minvio": 0.5, "mtp_worst": 100, "mtp_avg": 100}
    expected |= {"validation": 4, "overridden": np.nan, "loss": 3}
    expected |= {"over_limit": 2 / 1.6, "looks": 0.5, "look_time": 0.1}
    assert measure(run) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("values", "t"), [([0, 2], 12.706), ([1, 2, 3], 4.303), (range(11), 2.228)])
def test_the_interval_is_students(values, t):
    values = np.array(values, float)
    error = values.std(ddof=1) / len(values) ** 0.5
    assert interval(values) == pytest.approx((values.mean(), t * error), rel=1e-3)


def results(folder, scenarios):
    """`id` has the lower Worst and `quantile` the lower Avg. The fourth seed of `adaptive` has no rival."""
    arms = {
        "adaptive": {1: ([1, 1], 3.2), 2: ([4, 4], 3.4), 3: ([2, 2], 3.3), 4: ([99, 99], 9)},
        "id": {1: ([4, 4], 3.0), 2: ([16, 16], 3.1), 3: ([8, 8], 3.05)},
        "quantile": {1: ([6, 0], 3.3), 2: ([24, 0], 3.3), 3: ([12, 0], 3.3)},
        "sign": {1: ([0.1, 0.1], 1), 2: ([0.1, 0.1], 1)},
    }
    return Results(
        {
            scenario: {
                arm: {
                    seed: made_up(
                        folder / scenario / arm / str(seed),
                        np.multiply(curve, 1 if arm == "adaptive" else worse),
                        loss,
                    )
                    for seed, (curve, loss) in seeds.items()
                }
                for arm, seeds in arms.items()
            }
            for scenario, worse in scenarios.items()
        }
    )


def cells(table, title):
    return re.split(r" *\| *", next(line for line in table.splitlines() if line.startswith(f"| {title}")))[
        2:-1
    ]


def test_each_measure_has_its_own_best_rival_and_a_miss_is_called_one(tmp_path):
    found = results(tmp_path, {"standard": 1, "high-lr": 8, "top-10": 1})
    verdicts = report.verdicts(found)
    assert cells(verdicts, "Worst") == [
        "4.00 (id)",
        "32.00 (id)",
        "4.00 (id)",
        "8.00",
        "6, and 3 in each",
        "met",
    ]
    assert cells(verdicts, "Avg")[::2] == ["3.00 (quantile)", "3.00 (quantile)", "2"]
    assert cells(verdicts, "Avg")[3::2] == ["6.00", "met"]
    assert cells(verdicts, "MinVio")[-3:] == ["1.00", "1", "met"]
    table = report.scenario_table(found, "standard")
    assert cells(table, "id")[:3] == ["3", "8.0 (4.0-16.0)", "8.00"]
    assert cells(table, "adaptive")[-1] == "+0.2500 ± 0.1242"  # 0.2, 0.3 and 0.25
    assert not re.search(r"\| +(- +)?\|", report.tables(found))
    assert report.render_plot(found).startswith(b"\x89PNG")


def test_one_weak_scenario_misses_the_target_for_worst(tmp_path):
    verdicts = report.verdicts(results(tmp_path, {"standard": 0.5, "high-lr": 16, "top-10": 1}))
    assert cells(verdicts, "Worst")[-3:] == ["8.00", "6, and 3 in each", "missed"]


def test_long_runs_and_ablations_are_paired_by_seed(tmp_path):
    runs = results(tmp_path, {"standard": 1}).runs["standard"]
    found = Results({"long": runs, "standard": runs | {"adaptive-no-trend": runs["quantile"]}})
    assert cells(report.long_runs(found), "Last loss") == ["+0.2500 ± 0.1242", "0.003", "missed"]
    assert cells(report.long_runs(found), "Loss over") == ["+0.0000 ± 0.0000", "+0.2500 ± 0.1242"]
    assert cells(report.ablations(found), "adaptive-no-trend")[:2] == ["3", "6.00x (6.00-6.00)"]


def test_no_verdict_is_given_on_fewer_than_three_scenarios(tmp_path):
    verdicts = report.verdicts(results(tmp_path, {"standard": 10, "top-10": 10}))
    assert cells(verdicts, "Worst")[-3:] == ["40.00", "6, and 3 in each", "incomplete"]


def test_no_verdict_is_given_without_quantile_or_on_two_seeds(tmp_path):
    runs = results(tmp_path, {"standard": 10, "high-lr": 10, "top-10": 10}).runs
    whole = runs["top-10"]
    for arms in ({arm: whole[arm] for arm in ("adaptive", "id")}, whole | {"quantile": whole["sign"]}):
        assert cells(report.verdicts(Results(runs | {"top-10": arms})), "Worst")[-1] == "incomplete"
