"""A rule from outside the package works wherever ours do."""

import json
import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Optional

import numpy as np
import pytest
import torch

from megatron_patches import load_run
from megatron_patches.balancers import Balancer, IDBalancer, TokenSums
from megatron_patches.balancing import Controller, Place, RouterCounter
from megatron_patches.balancing.router_counter import count_assignments
from megatron_patches.config import build_config, load_config
from megatron_patches.config.schema import config_for_script
from megatron_patches.errors import UserError
from megatron_patches.export import export_run
from tests.support import oracles
from tests.support.own_rule import HalfID, ScoreDrift
from tests.support.routing import Tape, logits
from tests.support.training import EP, PP, TP
from tests.training.nano import train, trained

RULE = "balancer=tests.support.own_rule.ScoreDrift"


def replay(scores_by_step, topk, ki=6e-3, drift=0.5):
    """One router's biases, in float64."""
    bias, before = 0.0, 0.5
    for scores in scores_by_step:
        counts = oracles.top_counts(scores + bias, topk)
        bias = bias + ki * (1 - counts / counts.mean()) - drift * (scores.mean(0) - before)
        bias, before = bias - bias.mean(), scores.mean(0)
        yield bias


def test_from_yaml_on_two_ranks_it_follows_its_equation_resumes_and_exports(tmp_path):
    flags = (RULE, "balancer.drift=0.25", EP, "megatron.micro_batch_size=1")
    tapes = train(tmp_path / "whole", *flags, ranks=2, probe=Tape()).ok().results
    run = load_run(tmp_path / "whole")
    for row in range(len(run.is_mtp)):
        calls = [[call for tape in tapes for call in tape[step, row]] for step in run.steps]
        steps = (
            np.concatenate([logits(weights)(x).reshape(-1, 8) for x, _, weights in step]) for step in calls
        )
        expected = list(replay(map(oracles.sigmoid, steps), 3, drift=0.25))
        np.testing.assert_allclose(run.bias[:, row], expected, atol=1e-6)

    train(tmp_path / "run", *flags, "megatron.exit_interval=2", ranks=2).ok()
    saved = str(tmp_path / "run/config.yaml")
    train(tmp_path / "run", "megatron.exit_interval=null", config=saved, ranks=2).ok()
    oracles.assert_same_records(tmp_path / "run", tmp_path / "whole")
    export_run(tmp_path / "run", tmp_path / "exported")
    assert "ScoreDrift" in (tmp_path / "exported/config.json").read_text()


@pytest.mark.parametrize("layout", [PP, pytest.param(TP, marks=pytest.mark.matrix)])
def test_its_statistics_do_not_depend_on_the_layout(tmp_path, layout):
    train(tmp_path / "start", "balancer=frozen", "megatron.train_iters=1").ok()
    flags = (RULE, f"megatron.pretrained_checkpoint={tmp_path / 'start'}", "megatron.train_iters=1")
    one, two = trained(tmp_path / "one", *flags), trained(tmp_path / "two", *flags, layout, ranks=2)
    np.testing.assert_allclose(two.bias, one.bias, atol=1e-6)


def test_a_subclass_of_ours_is_never_swapped_for_its_base():
    rule = HalfID(kd=0)
    config = config_for_script(rule, "runs/half", {})
    assert config.balancer is rule and rule.name == "HalfID"
    assert build_config(json.loads(json.dumps(config.to_tree()))).balancer == rule


def test_keywords_replace_the_settings_of_a_whole_config():
    config = config_for_script(load_config("tiny"), "elsewhere", {"window": 7})
    assert (config.run.dir, config.run.window, config.run.loads_every) == ("elsewhere", 7, 1)


def test_the_command_finds_a_rule_in_the_working_folder(tmp_path):
    (tmp_path / "mine.py").write_text(Path(sys.modules[ScoreDrift.__module__].__file__).read_text())
    command = [Path(sys.executable).with_name("idbal"), "train", "tiny", "balancer=mine:ScoreDrift"]
    done = subprocess.run([*command, "balancer.drif=1"], cwd=tmp_path, capture_output=True, text=True)
    assert "Did you mean 'balancer.drift'?" in done.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.Rule", "Cannot import the balancer 'missing.Rule': No module named 'missing'"),
        ("tests.support.own_rule.Missing", "has no attribute 'Missing'"),
        ("tests.support.own_rule.Sums", "is not a subclass"),
        ("ScoreDrift", "give its import path"),
    ],
)
def test_a_path_that_names_no_rule_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        build_config({"balancer": name})


class Scores(RouterCounter):
    """The least adapter: a router that is given its scores."""

    bias = None

    def __init__(self):
        super().__init__(Place(False, 1))
        self.bias = torch.zeros(4)

    def is_frozen(self):
        return False

    def scores(self, inputs):
        return inputs

    def route(self, scores, real=None):
        self.count(count_assignments((scores + self.bias).topk(1).indices, 4, real), scores, real)


def test_the_core_needs_no_process_group_and_measures_no_pad():
    router, rule, chance = Scores(), ScoreDrift(), torch.Generator().manual_seed(0)
    controller, steps = (
        Controller([router], rule, 4, 1, torch.device("cpu")),
        torch.rand(3, 20, 4, generator=chance),
    )
    for scores, expected in zip(steps, replay(steps[:, :15].double().numpy(), 1), strict=True):
        controller.begin_step(rule)
        router.route(scores[:10])
        router.route(scores[10:], torch.arange(10)[:, None] < 5)
        router.route(scores, torch.zeros(20, 1, dtype=torch.bool))
        assert controller.end_step()[0, :4].sum() == 15
        np.testing.assert_allclose(router.bias, expected, atol=1e-6)


class PerToken(Balancer):
    def statistics(self):
        return TokenSums(lambda scores, bias, topk: scores)


class Unnamed(Balancer):
    def init(self, bias):
        return (bias,)


@pytest.mark.parametrize(
    ("rule", "message"), [(PerToken(), "must be sums over tokens"), (Unnamed(), "named tuple")]
)
def test_a_rule_that_breaks_the_contract_is_told_so(rule, message):
    with pytest.raises(UserError, match=message):
        Controller([router := Scores()], rule, 4, 1, torch.device("cpu")).begin_step(rule)
        router.route(torch.ones(3, 4))


def test_the_core_imports_no_megatron():
    code = "import sys, megatron_patches.loggers.run_log; print('megatron' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@dataclass(frozen=True)
class Settings(Balancer):
    name: str = "id"
    Kp: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)
    clip: Optional[float] = None  # noqa: UP045


def test_settings_with_capitals_tuples_and_optionals_are_set_and_read_back():
    settings = ["balancer.Kp=0.5", "balancer.betas=[0.5,0.6]", "balancer.clip=2"]
    config = load_config("tiny", [f"balancer={__name__}.Settings", *settings])
    assert config.balancer == Settings("id", 0.5, (0.5, 0.6), 2.0) == build_config(config.to_tree()).balancer


def test_a_default_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match=r"ki = 0\.0001 in Gentle would be ignored"):
        type("Gentle", (IDBalancer,), {"ki": 1e-4})()
    assert make_dataclass("Gentle", [("ki", float, 1e-4)], bases=(IDBalancer,), frozen=True)().ki == 1e-4


def test_another_score_function_is_measured_and_one_that_megatron_lacks_is_refused():
    from megatron_patches.integrations.megatron_routers import MegatronRouterCounter
    from megatron_patches.megatron_args.router_flags import router_settings

    counter = SimpleNamespace(router=SimpleNamespace(gating=torch.clone, score_function="sqrtsoftplus"))
    np.testing.assert_allclose(
        MegatronRouterCounter.scores(counter, torch.zeros(1, 4)), np.log(2) ** 0.5, 1e-6
    )
    with pytest.raises(UserError, match="only through attach"):
        router_settings(type("Raw", (Balancer,), {"score_function": "logits"})())


class DividesByZero(Balancer):
    def step(self, state, counts, stats):
        return state._replace(bias=state.bias / 0)


def test_a_bias_that_is_not_finite_stops_the_run_before_it_is_saved(tmp_path):
    train(tmp_path, f"balancer={__name__}.DividesByZero").refused("not finite at step 1")
    assert not list(tmp_path.glob("checkpoints/iter_*"))
