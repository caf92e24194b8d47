"""Routers are found by structure: each model works, against its real dispatch, or is refused by name."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from megatron_patches import attach, load_run
from megatron_patches.errors import UserError
from tests.balancing.test_own_rule import replay as replay_own_rule
from tests.integrations.loops import Dispatch, adam, assert_follows, batch, biases, train
from tests.integrations.tiny_models import EXPERTS, GROUPS, TOPK, tiny_model
from tests.support import oracles
from tests.support.own_rule import ScoreDrift

WITH_BIAS = sorted(
    file.parent.name
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if b"e_score_correction_bias" in file.read_bytes()
)
#: Beside the two best known: a bias in the MoE layer, and a [1, E] parameter in a child of a softmax router.
QUICK = ("deepseek_v3", "glm4_moe", "minimax_m2", "ernie4_5_moe")
REFUSED = {"longcat_flash": "LongcatFlashForCausalLM: it has zero-computation experts"}
SURVEY = [
    kind if kind in QUICK or kind in REFUSED else pytest.param(kind, marks=pytest.mark.matrix)
    for kind in (*WITH_BIAS, "afmoe", "lfm2_moe")
]


@pytest.mark.parametrize("kind", SURVEY)
def test_a_model_works_or_is_refused(kind, tmp_path):
    model = tiny_model(kind)
    optimizer, dispatch = adam(model), Dispatch(model)
    if kind in REFUSED:
        with pytest.raises(UserError, match=REFUSED[kind]):
            attach(model, optimizer, "id", tmp_path)
        return
    attach(model, optimizer, "id", tmp_path, loads_every=1, signals_every=2)
    for step in range(2):
        inputs = batch(step)
        del inputs["labels"]
        dispatch.counted(lambda: model(**inputs, use_cache=False), inputs)[0].square().mean().backward()  # noqa: B023
        optimizer.step()
        optimizer.zero_grad()
        dispatch.end_step()
    counts = np.array(dispatch.steps)
    busy = counts.sum((0, 2)) > 0  # a text gives ERNIE's routers for images nothing
    run = load_run(tmp_path)
    np.testing.assert_array_equal(run.counts, counts)
    np.testing.assert_allclose(run.bias[:, busy], oracles.replay_id(counts[:, busy]), atol=1e-7)
    np.testing.assert_array_equal(biases(model), run.bias[-1])
    assert busy.any() and not run.bias[:, ~busy].any() and (run.output_magnitude[1, busy] > 0).all()


class Gate(nn.Module):
    """Like the gates of remote code: it takes [B, S, H], and returns the indices first and no logits."""

    def __init__(self, uses_bias=True):
        super().__init__()
        self.projection, self.uses_bias = nn.Linear(4, 4, bias=False), uses_bias
        nn.init.eye_(self.projection.weight)
        self.register_buffer("e_score_correction_bias", torch.zeros(4))

    def forward(self, hidden):
        _, _, size = hidden.shape
        scores = self.projection(hidden).view(-1, size).sigmoid()
        chosen = (scores + self.uses_bias * self.e_score_correction_bias).topk(1).indices
        return chosen, scores.gather(1, chosen)


def test_a_plain_torch_model_gives_the_known_biases_and_an_empty_step_changes_nothing(tmp_path):
    model = nn.Sequential(Gate())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    attach(model, optimizer, "id", tmp_path, loads_every=1)
    for counts in ([5, 1, 1, 1], None, [6, 1, 1, 0]):
        if counts:
            model(torch.eye(4).repeat_interleave(torch.tensor(counts), 0)[None])[1].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    run, first = load_run(tmp_path), [-0.009, 0.003, 0.003, 0.003]
    np.testing.assert_allclose(run.bias[:, 0], [first, first, [-0.024, 0.006, 0.006, 0.012]], atol=1e-8)
    assert run.maxvio[:, 0].tolist() == [1.5, 0, 2] and np.isnan(run.lm_loss).all()


def with_scores(tmp_path, rule):
    """Trains three steps. Returns the run, and each step's real scores in the first router."""
    model, scores = tiny_model(), []
    optimizer = adam(model)
    attach(model, optimizer, rule, tmp_path, loads_every=1, signals_every=1)
    model.model.layers[1].mlp.gate.register_forward_hook(lambda *call: scores.append(call[2][0].detach()))
    train(model, optimizer, Dispatch(model), range(3), micro_batches=1)
    real = [batch(100 * step)["attention_mask"].flatten().bool() for step in range(3)]
    return load_run(tmp_path), [
        oracles.sigmoid(s[r].double().numpy()) for s, r in zip(scores, real, strict=True)
    ]


def test_a_rule_of_the_user_gets_the_scores_of_real_tokens(tmp_path):
    run, scores = with_scores(tmp_path, ScoreDrift())
    np.testing.assert_allclose(run.bias[:, 0], list(replay_own_rule(scores, TOPK)), atol=1e-6)
    unbiased, biased = (np.argsort(scores[2] + bias)[:, -TOPK:] for bias in (0, run.bias[1, 0]))
    overridden = 1 - (unbiased[:, :, None] == biased[:, None]).any(-1).mean()
    assert run.overridden_share[2, 0] == pytest.approx(overridden) and overridden > 0


def test_quantile_follows_the_exact_quantile(tmp_path):
    run, scores = with_scores(tmp_path, {"name": "quantile", "bins": 100_000})
    for before, after, step in zip(
        [np.zeros(EXPERTS), *run.bias[:, 0]], run.bias[:, 0], scores, strict=False
    ):
        np.testing.assert_allclose(after, oracles.exact_quantile(step, before, TOPK), atol=1e-4)


def test_sign_with_a_schedule_on_group_limited_routers(tmp_path):
    model = tiny_model(**GROUPS)
    optimizer, dispatch = adam(model), Dispatch(model)
    attach(model, optimizer, {"name": "sign", "schedule": [{"step": 3, "scale": 0}]}, tmp_path, loads_every=1)
    train(model, optimizer, dispatch, range(3))
    assert_follows(tmp_path, dispatch.steps, biases(model), lambda n: oracles.replay_sign(n)[[0, 1, 1]])


@pytest.mark.parametrize("rule", ["sign", {"name": "id", "ki": 6e-4, "kd": 6e-4}])
def test_many_softmax_scores_take_gains_of_their_size(tmp_path, rule):
    model = tiny_model("ernie4_5_moe", moe_num_experts=64)
    attach(model, optimizer := adam(model), rule, tmp_path)
    model(**batch(0)).loss.backward()
    optimizer.step()
    assert 0 < abs(biases(model)).max() < 1 / 64


@pytest.mark.parametrize("rule", ["rms", "smebu"])
def test_the_other_rules_move_the_bias_against_the_load(tmp_path, rule):
    attach(model := Gate(), optimizer := adam(model), rule, tmp_path)
    model(torch.eye(4).repeat_interleave(torch.tensor([5, 1, 1, 1]), 0)[None])[1].sum().backward()
    optimizer.step()
    assert np.sign(biases(model)).tolist() == [[-1, 1, 1, 1]]


def differing():
    return nn.ModuleList([tiny_model(), tiny_model(n_routed_experts=4)])


def with_bias():
    model = tiny_model()
    model.model.layers[1].mlp.gate.e_score_correction_bias += 0.1
    return model


def without_indices():
    model = nn.Linear(4, 4)
    model.register_buffer("e_score_correction_bias", torch.zeros(4))
    return model


@pytest.mark.parametrize(
    ("make", "rule", "message"),
    [
        (lambda: tiny_model("mixtral"), "id", "MixtralForCausalLM: it has no MoE router with a routing bias"),
        (lambda: Gate(uses_bias=False), "id", "chooses experts without its e_score_correction_bias"),
        (without_indices, "id", "returns the indices"),
        (differing, "id", "top-2 of 4 and top-2 of 8"),
        (lambda: tiny_model("ernie4_5_moe"), "quantile", "its scores are softmax"),
        (lambda: tiny_model("ernie4_5_moe", moe_num_experts=64), "id", "smaller ones.*'ki': 0.0006"),
        (lambda: tiny_model("kolibri1"), ScoreDrift(), "its scores are logits"),
        (Gate, "quantile", "its scores are unknown"),
        (lambda: tiny_model(**GROUPS), "quantile", "no group-limited routing"),
        (with_bias, "none", "Use frozen"),
        (Gate, "adaptive", "'adaptive' needs LookAhead"),
        (Gate, "aux_loss", "'aux_loss' adds to the loss"),
        (lambda: Gate().to("meta"), "id", "on the meta device"),
        (lambda: nn.DataParallel(Gate()), "id", "Use DDP"),
    ],
)
def test_what_does_not_fit_is_refused_before_a_folder_is_made(make, rule, message, tmp_path):
    model = make()
    with pytest.raises(UserError, match=message):
        attach(model, adam(model), rule, tmp_path / "run")
    assert not (tmp_path / "run").exists()
