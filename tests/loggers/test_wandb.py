"""The real wandb client, offline or against a server of the test's own on a loopback port."""

import base64
import json
import os
import signal
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_patches import load_run
from megatron_patches.config import load_config
from megatron_patches.loggers import dashboards
from megatron_patches.metrics.signals import ROUTER_SIGNALS
from tests.loggers.wandb_file import offline_runs
from tests.loggers.wandb_server import Server
from tests.report.made_up import write_run
from tests.support.training import train

KEY = "0123456789abcdef" * 2 + "fedcba98"
PROJECT = "wandb.project=moe"
OURS = ("train/", "backbone/", "mtp/", "maxvio_by_layer/", "minvio_by_layer/", "validation/")


def environment(home, url, mode="online", key=KEY):
    """wandb knows no server but `url`, and no login but `key`."""
    folders = {f"WANDB_{kind}_DIR": str(home / "wandb-home") for kind in ("CONFIG", "CACHE", "DATA")}
    settings = {"WANDB_BASE_URL": url, "WANDB_MODE": mode, "NETRC": str(home / "netrc"), "no_proxy": "*"}
    return folders | settings | {"WANDB_ERROR_REPORTING": "false"} | ({"WANDB_API_KEY": key} if key else {})


def assert_no_key_in(folder, output):
    forms = (KEY.encode(), base64.b64encode(f"api:{KEY}".encode()))
    for content in (output.encode(), *(path.read_bytes() for path in folder.rglob("*") if path.is_file())):
        assert KEY.encode() not in content
    assert not any(form in output.encode() for form in forms)


class KillAfter:
    def __init__(self, step):
        self.step = step

    def on_train_step_start(self, context):
        if context.train_state.iteration == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Saved at step 4, killed after step 6 and resumed, with gains that raise an alarm."""
    home = tmp_path_factory.mktemp("wandb")
    folder = home / "hot"
    settings = (PROJECT, "balancer.ki=0.6", "megatron.train_iters=12", "megatron.save_interval=4")
    settings += ("megatron.eval_interval=4", "run.window=4", f"megatron.tensorboard_dir={home / 'tb'}")
    with Server() as server:
        env = environment(home, server.url, "offline")
        assert train(folder, *settings, env=env, probe=KillAfter(6)).codes == [-signal.SIGKILL]
        output = train(folder, *settings, env=env).ok().output
    assert server.requests == 0
    jobs = offline_runs(folder)
    return SimpleNamespace(run=load_run(folder), jobs=jobs, wandb=jobs[-1], output=output, home=home)


def test_a_killed_and_resumed_run_has_every_step_once(offline):
    run, history = offline.run, offline.wandb.history
    assert len({job.run.run_id for job in offline.jobs if job.history}) == 1
    for key, values in {
        "train/tokens": 256 * run.steps,
        "train/lm_loss": run.lm_loss,
        "backbone/maxvio": run.maxvio[:, :4].mean(1),
        "backbone/maxvio_worst_layer": run.maxvio[:, :4].max(1),
        "backbone/maxvio_floor": run.maxvio_floor,
        "mtp/minvio": run.minvio[:, 4],
        "maxvio_by_layer/layer_03": run.maxvio[:, 2],
        "minvio_by_layer/mtp_01": run.minvio[:, 4],
    }.items():
        np.testing.assert_allclose(history[key], list(zip(range(1, 13), values, strict=True)), rtol=1e-6)
    validation = list(zip((4, 8, 12), run.validation["maxvio"][:, :4].mean(1), strict=True))
    np.testing.assert_allclose(history["validation/backbone_maxvio"], validation, rtol=1e-6)


def test_our_keys_are_the_documented_ones_beside_megatrons(offline):
    layers = ("layer_01", "layer_02", "layer_03", "layer_04", "mtp_01")
    parts, violations = ("backbone", "mtp"), ("maxvio", "minvio")
    assert {key for key in offline.wandb.history if key.startswith(OURS)} == {
        *("train/tokens", "train/lm_loss", "train/grad_norm", "train/step_seconds"),
        *("backbone/maxvio_floor", "validation/lm_loss"),
        *(f"{part}/{name}" for part in parts for name in (*ROUTER_SIGNALS, "maxvio_worst_layer")),
        *(f"{name}_by_layer/{layer}" for name in violations for layer in layers),
        *(f"validation/{part}_{name}" for part in parts for name in violations),
    }
    megatrons = np.array(offline.wandb.history["lm loss"])
    np.testing.assert_allclose(megatrons, offline.wandb.history["train/lm_loss"][4:], rtol=1e-6)


def test_the_runs_table_has_the_balancer_and_the_papers_summaries(offline):
    run, wandb = offline.run, offline.wandb
    assert (wandb.run.project, wandb.run.run_group, wandb.run.display_name) == ("moe", "micro", "hot")
    columns = [wandb.config[key] for key in ("balancer", "balancer_ki", "balancer_kd", "num_experts")]
    assert columns == ["id", 0.6, 0.006, 16]
    expected = {
        "backbone/maxvio_worst": run.maxvio[:, :4].max(),
        "backbone/maxvio_avg": run.maxvio[:, :4].mean(),
        "backbone/maxvio_last1k": run.maxvio[:, :4].mean(),
        "mtp/minvio_avg": run.minvio[:, 4].mean(),
        "lm_loss_last1k": run.lm_loss.mean(),
    }
    assert {key: wandb.summary[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_the_heat_map_shows_the_loads(offline):
    paths = offline.wandb.history["loads/heat_map.path"]
    assert [step for step, _ in paths] == [8, 12]
    (file,) = offline.run.folder.glob(f"wandb/offline-run-*/files/{paths[-1][1]}")
    pixels, counts = np.array(Image.open(file)).astype(int), offline.run.counts[-1]
    cells = pixels[:: len(pixels) // 5, :: pixels.shape[1] // 16]
    ratio, red = counts / counts.mean(1, keepdims=True), cells[..., 0] > cells[..., 2]
    assert red[ratio > 1.1].all() and not red[ratio < 0.9].any()


def test_alarms_become_alerts(offline):
    lines = [line.removeprefix("ALARM ") for line in offline.output.splitlines() if "ALARM" in line]
    assert lines and [alert.text for alert in offline.wandb.alerts] == lines


def test_it_says_how_to_sync_and_shows_no_key(offline):
    latest = max(offline.run.folder.glob("wandb/offline-run-*/*.wandb")).parent
    (line,) = (line for line in offline.output.splitlines() if "wandb" in line and "offline" in line)
    assert line.endswith(f"wandb sync {latest}")
    assert (offline.run.folder / "wandb" / "latest-run").resolve() == latest
    assert_no_key_in(offline.run.folder, offline.output)


def test_tensorboard_has_the_same_scalars(offline):
    events = EventAccumulator(str(offline.home / "tb")).Reload()
    ours = {key: values for key, values in offline.wandb.history.items() if key.startswith(OURS)}
    assert {tag for tag in events.Tags()["scalars"] if tag.startswith(OURS)} == ours.keys()
    for key, values in ours.items():
        logged = [(event.step, event.value) for event in events.Scalars(key)]
        np.testing.assert_allclose(logged, values, rtol=1e-6, err_msg=key)


def test_an_online_run_continues_its_curves_and_fills_what_the_server_lost(tmp_path):
    settings = (PROJECT, "megatron.train_iters=7", "megatron.exit_interval=4")
    with Server() as server:
        env = environment(tmp_path, server.url)
        train(tmp_path / "run", *settings, env=env).ok()
        del server.history[2:]  # as when a node dies before it has sent its last steps
        output = train(tmp_path / "run", *settings, env=env).ok().output
    run, rows = load_run(tmp_path / "run"), map(json.loads, server.history)
    sent = [(row["_step"], row["train/lm_loss"]) for row in rows]
    np.testing.assert_allclose(sent, list(zip(range(1, 8), run.lm_loss, strict=True)))
    assert f"wandb: {server.url}/team/moe/runs/{run.info['wandb_id']}" in output
    assert server.run_ids - {None} == {run.info["wandb_id"]}
    assert_no_key_in(run.folder, output)


def test_without_a_project_nothing_is_sent_or_created(tmp_path):
    with Server() as server:
        env = environment(tmp_path, server.url) | {"WANDB_PROJECT": "other"}
        output = train(tmp_path / "run", "megatron.train_iters=1", env=env).ok().output
    assert server.requests == 0 and not list(tmp_path.rglob("*wandb*")) and "wandb" not in output


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("no login", "no valid login"), ("refusal", "wandb is offline"), ("silence", "does not answer")],
)
def test_training_goes_on_offline(tmp_path, trouble, reason):
    with Server(status=401) as server, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}" if trouble == "silence" else server.url
        env = environment(tmp_path, url, key=trouble != "no login" and KEY) | {"WANDB_INIT_TIMEOUT": "2"}
        output = train(tmp_path / "run", PROJECT, "megatron.train_iters=2", env=env).ok().output
    assert reason in output and "wandb sync" in output
    assert [step for step, _ in offline_runs(tmp_path / "run")[-1].history["backbone/maxvio"]] == [1, 2]
    assert_no_key_in(tmp_path / "run", output)


def test_catching_up_on_a_long_run_is_bounded_and_keeps_the_peak(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr(dashboards, "CATCH_UP_STEPS", 20)
    maxvio = np.ones((1000, 100))
    maxvio[123, 0] = 99
    run = load_run(write_run(tmp_path / "run", maxvio))
    with Server() as server:
        for name, value in environment(tmp_path, server.url, "offline").items():
            monkeypatch.setenv(name, value)
        with wandb.init(dir=run.folder, settings={"console": "off", "silent": True}) as session:
            config = load_config("tiny", [f"run.dir={run.folder}"]).to_tree()
            dashboards.Wandb(session, config).start(run.info, run.records)
        wandb.teardown()
    history = offline_runs(run.folder)[0].history
    worst = dict(history["backbone/maxvio_worst_layer"])
    assert len(worst) <= 42 and worst[124] == 99 and worst.keys() >= set(range(981, 1001))
    assert sum(key.startswith("maxvio_by_layer/") for key in history) == dashboards.MAX_LAYER_CHARTS
