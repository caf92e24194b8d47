"""A run resumes across new flags and new defaults, and each parameter group keeps its own settings."""

import json
import math
import shutil

import pytest

from megatron_patches import load_run
from tests.hooks.stock_models import MIXTRAL
from tests.hooks.test_drop_in import wrap
from tests.support import training
from tests.support.ranks import on_ranks
from tests.training.nano import NANO, train, trained

LONGER = "megatron.train_iters=5"


def edit_settings(folder, without=(), **values):
    info = json.loads((folder / "run.json").read_text())
    info["settings"] = {key: value for key, value in info["settings"].items() if key not in without} | values
    (folder / "run.json").write_text(json.dumps(info))


def test_flags_that_only_sound_operational_are_fixed(shared, copy):
    flags = ("megatron.mscale=2", "megatron.mscale_all_dim=1", "megatron.logits_load_loss_alpha=0.5")
    train(copy(shared()), *flags).refused("mscale: 1.0 -> 2.0", "mscale_all_dim", "logits_load_loss_alpha")


def test_a_setting_that_did_not_exist_counts_as_its_default(shared, copy):
    folder = copy(shared())
    edit_settings(folder, without=("balancer.kd", "megatron.adam_eps"), **{"megatron.gone_since": 3})
    train(folder, "balancer.kd=0", "megatron.adam_eps=1e-3").refused("kd: 0.006 -> 0", "eps: 1e-08 -> 0.001")
    assert len(trained(folder, LONGER).steps) == 5


def train_on_a_later_megatron(folder):
    from megatron.training import arguments

    original = arguments._add_regularization_args

    def changed(parser):
        parser = original(parser)
        parser.add_argument("--new-in-this-release", type=int, default=7)
        parser.set_defaults(adam_eps=1e-2, moe_z_loss_coeff=0.1, qk_layernorm=False, mscale=3.0)
        return parser

    arguments._add_regularization_args = changed
    training._train(NANO, [f"run.dir={folder}", "device=cpu", "megatron.train_iters=6"], None)


def test_changed_defaults_neither_refuse_nor_change_a_run(shared, copy):
    folder = copy(shared())
    output = on_ranks(train_on_a_later_megatron, folder).ok().output
    assert "megatron.adam_eps stays 1e-08" in output and "megatron.moe_z_loss_coeff stays None" in output
    run, unbroken = load_run(folder), load_run(shared("megatron.train_iters=6"))
    assert run.lm_loss.tobytes() == unbroken.lm_loss.tobytes()
    assert run.info["settings"] == unbroken.info["settings"]


def test_a_flag_that_was_set_and_is_now_left_out_is_a_change(shared, copy):
    train(copy(shared()), "megatron.weight_decay=null").refused("weight_decay: 0.1 -> 0.01")


def test_the_micro_batch_size_may_change_under_a_batch_schedule(tmp_path):
    schedule = ("megatron.global_batch_size=null", "megatron.step_batch_size_schedule=0:2 64:4")
    train(tmp_path, *schedule, "megatron.train_iters=1").ok()
    run = trained(tmp_path, *schedule, "megatron.train_iters=3", "megatron.micro_batch_size=1")
    assert run.records["tokens"].tolist() == [64, 192, 320]


class LearningRates:
    """For each step, the rates that the embedding, a hidden matrix and a norm are updated with."""

    def __init__(self):
        self.result = []

    def on_train_step_start(self, context):
        rates = {
            id(weight): group["lr"] for group in context.optimizer.param_groups for weight in group["params"]
        }
        ends = ("word_embeddings.weight", "linear_qkv.weight", "q_layernorm.weight")
        weights = list(context.model[0].named_parameters())
        self.result.append([next(rates[id(w)] for name, w in weights if name.endswith(end)) for end in ends])


def test_each_parameter_group_keeps_its_rates_through_a_resume_an_extension_and_a_load(tmp_path):
    own = ("decoupled_lr=1e-2", "decoupled_min_lr=2e-3", "use_mup=true", "mup_base_hidden_size=8")
    flags = [f"megatron.{flag}" for flag in (*own, "lr_decay_iters=5", "save_interval=1")]
    run, copied = tmp_path / "run", tmp_path / "copied"
    jobs = [
        (run, "megatron.train_iters=2", "megatron.exit_interval=1"),
        (run, "megatron.train_iters=2"),
        (run, "megatron.train_iters=3"),
        (copied, "megatron.train_iters=4", f"megatron.load={run}"),
    ]
    rates = [rate for job in jobs for rate in train(*job, *flags, probe=LearningRates()).ok().results[0]]
    bounds = [(1e-2, 2e-3), (1e-3 / 4, 1e-4 / 4), (1e-3, 1e-4)]  # muP divides by the ratio of the widths
    shares = [(1 + math.cos(math.pi * step / 5)) / 2 for step in range(4)]
    assert rates == [pytest.approx([low + share * (high - low) for high, low in bounds]) for share in shares]

    shutil.rmtree(copied)
    # The embedding's rate falls below the others, so Megatron sorts the groups anew.
    lower = ("megatron.lr=8e-4", "megatron.decoupled_lr=1e-4", "megatron.decoupled_min_lr=0")
    (rates,) = train(*jobs[-1], *flags, *lower, probe=LearningRates()).ok().results[0]
    bounds = [(1e-4, 0), (8e-4 / 4, 1e-4 / 4), (8e-4, 1e-4)]
    assert rates == pytest.approx([low + shares[3] * (high - low) for high, low in bounds])


def test_a_scripts_own_arguments_are_fixed_whatever_their_names(tmp_path):
    flags = [*MIXTRAL, "--train-iters=1", "--mask-prob=0.3"]  # a script may read what `train` refuses
    wrap(tmp_path / "run", *flags).ok()
    outcome = wrap(tmp_path / "run", *flags, f"--trace-to={tmp_path}/trace", "--mask-prob=0.2")
    outcome.refused("megatron.trace_to: None ->", "megatron.mask_prob: 0.3 -> 0.2")


def test_the_order_of_softmax_and_top_k_is_fixed(tmp_path):
    flags = ("balancer=aux_loss", "megatron.train_iters=1", "megatron.moe_router_qb_num_bins=10")
    assert "quantile_balancing: megatron.moe_router_qb_num_bins" in train(tmp_path, *flags).ok().output
    train(tmp_path, *flags, "megatron.moe_router_pre_softmax=true").refused("pre_softmax: False -> True")
