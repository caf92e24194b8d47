"""Prove the table by training: what changes Megatron's arithmetic changes ours, or is refused by name."""

import random
from pathlib import Path

import pytest
import yaml

from megatron_patches.config import load_config
from megatron_patches.megatron_args import table
from tests.megatron_args import sweep
from tests.support.ranks import Ranks
from tests.training.nano import NANO

CASES = yaml.safe_load(Path(__file__).with_name("sweep.yaml").read_bytes())
#: Those that act on the arithmetic or on how it is computed, and that a CPU accepts.
FLAGS = [
    name
    for name, row in table.entries().items()
    if row.role != "operation" and row.resume != "balancer" and not (row.derived or row.library)
    if not (row.refuse and not row.off)
    and name not in f"{CASES['several_ranks']} {CASES['initialisation']}".split()
]
#: A fixed flag must do more than round differently; a free one may sum in another order.
TOLERANCE = {"fixed": 1e-5, "free": 2e-3}


def nano_values():
    from megatron_patches.megatron_args.flags import read_flags, with_defaults

    flags = read_flags(load_config(NANO, [f"megatron.{flag}" for flag in sweep.SMALL]).megatron)
    return vars(with_defaults(flags)) | {"tokenizer_type": "NullTokenizer", "architecture": "qwen3-next"}


def prerequisites(name, values):
    """The settings under which the flag has an effect."""
    row, words = table.entry(name), []
    if row.is_idle(values):
        need = row.needs[0]
        words = CASES["needs"].get(need, need.partition("|")[0]).split()
        if "=" not in words[0]:
            words = [*prerequisites(need, values), other_values(need, values)[0]]
    return [*words, *str(CASES["values"].get(name, "")).split()[1:]]


def other_values(name, values):
    from megatron_patches.megatron_args.flags import _actions, plain

    action, now = _actions()[name][0], plain(values[name])
    if name in CASES["values"]:
        others = [str(CASES["values"][name]).split()[0]]
    elif action.nargs == 0:
        others = [not now]
    elif action.choices:
        others = [choice for choice in plain(list(action.choices)) if choice != now]
    else:
        assert isinstance(now, int | float), f"sweep.yaml needs a value for {name}"
        others = [2 * now or (1 if action.type is int else 0.5)]
    return [f"{name}={value}" for value in others]


def verdict(train, model, name, before, flag):
    base, tried = train(model, *before), train(model, *before, flag)
    if tried.numbers is None:
        return "refused" if name in tried.output.partition("Error")[2] else f"fails: {tried.output[-300:]}"
    if base.numbers is None:
        return "changes"
    return "changes" if tried.differs_from(base, TOLERANCE[table.entry(name).resume]) else "same"


def try_flags(names, scratch):
    """Each case's verdicts. Megatron's own model is asked only where ours does not do as the table says."""
    train, values = sweep.trainer(scratch), nano_values()
    for name in names:
        before, is_free = prerequisites(name, values), table.entry(name).resume == "free"
        models = ["qwen3.8-next"] if is_free else ["qwen3.8-next", "qwen3-next"]
        if table.entry(name).is_idle(values) and train(models[0], *before).numbers is None:
            yield name, name, {"all": "out of reach"}  # what it needs is refused, or needs a GPU
            continue
        for flag in other_values(name, values):
            verdicts = {model: verdict(train, model, name, before, flag) for model in models}
            if not set(verdicts.values()) <= {"same" if is_free else "changes", "refused"}:
                verdicts["stock"] = verdict(train, "stock", name, before, flag)
            yield name, flag, verdicts


def problems(names, scratch):
    found = []
    for name, flag, verdicts in try_flags(names, scratch):
        print(flag, verdicts, flush=True)
        stock, ours = verdicts.pop("stock", None), set(verdicts.values())
        if any(one.startswith("fails") for one in ours) and stock in ("same", "changes"):
            found.append(f"{flag} trains Megatron's model, and ours {ours}")
        elif table.entry(name).resume == "free":
            found += [f"{flag} may change on a resume, but changes the result"] * ("changes" in ours)
        elif "same" in ours and stock == "changes":
            found.append(f"{flag} changes Megatron's model, and is ignored: {verdicts}")
        elif "same" in ours and name not in CASES["no_effect_here"].split():
            found.append(f"{flag} shows no effect, so sweep.yaml needs a better case for it")
    return found


def assert_table_holds(names, tmp_path):
    outcome = Ranks(problems, names, tmp_path).wait(timeout=1800).ok()
    print(outcome.output)
    assert outcome.results == [[]]


def test_a_sample_of_flags(tmp_path):
    once_ignored = ["attn_logit_softcapping", "softmax_type", "rmsnorm_weight_decay_mult", "moe_router_dtype"]
    assert_table_holds([*once_ignored, *random.Random(0).sample(FLAGS, 6)], tmp_path)


@pytest.mark.matrix
@pytest.mark.parametrize("part", range(4))
def test_every_flag(tmp_path, part):
    assert_table_holds(FLAGS[part * len(FLAGS) // 4 : (part + 1) * len(FLAGS) // 4], tmp_path)
