"""Megatron's router flags: from the balancer, what the user has said, and what a checkpoint has saved."""

import math
from collections.abc import Mapping
from typing import Any

from megatron_patches.balancers import Balancer
from megatron_patches.balancers.statistics import ScoreHistogram
from megatron_patches.errors import UserError

SCORES, PRE_SOFTMAX, TOPK = "moe_router_score_function", "moe_router_pre_softmax", "moe_router_topk"
BIAS, KIND, COEFFICIENT = (
    "moe_router_enable_expert_bias",
    "moe_router_load_balancing_type",
    "moe_aux_loss_coeff",
)
SEQUENCE_LOSS, QUANTILE = "seq_aux_loss", "quantile_balancing"
#: They decide a model's output, and no tensor's shape shows them. No balancer changes them.
MODEL_FLAGS = (
    *(SCORES, PRE_SOFTMAX, TOPK),
    *("moe_router_topk_scaling_factor", "moe_router_num_groups", "moe_router_group_topk"),
)
#: A job takes these from its checkpoint, unless the user sets them.
INHERITED = (*MODEL_FLAGS, BIAS, KIND, COEFFICIENT)

Values = Mapping[str, Any]


def router_settings(
    balancer: Balancer, said: Values | None = None, saved: Values | None = None
) -> dict[str, Any]:
    """The flags under which Megatron's routers do what the balancer needs, and otherwise stay as they are.

    `said` beats `saved`, which beats the rule's defaults; a null in `said` restores the default. Of the
    balancing losses only the sequence-level one is kept: the balancer takes the place of the others.
    """
    said, saved = said or {}, saved or {}
    _refuse_other_routing(said, saved)
    settings = {name: given[name] for given in (saved, said) for name in MODEL_FLAGS if name in given}
    settings[SCORES] = settings.get(SCORES) or balancer.score_function
    if settings[SCORES] not in ("sigmoid", "softmax", "sqrtsoftplus"):
        raise UserError(f"score_function '{settings[SCORES]}' works only through attach. Use sigmoid.")
    if settings[SCORES] != "softmax":
        settings[PRE_SOFTMAX] = False

    terms = {}
    if balancer.aux_loss_coefficient or (balancer.score_function == "softmax" and not balancer.biased):
        terms["aux_loss"] = balancer.aux_loss_coefficient
    if coefficient := _sequence_coefficient(said, saved, has_own_loss=bool(terms)):
        terms[SEQUENCE_LOSS] = coefficient
    kinds, coefficients = zip(*(terms or {"none": 0.0}).items(), strict=True)
    settings[KIND], settings[COEFFICIENT] = (
        list(each) if len(terms) > 1 else each[0] for each in (kinds, coefficients)
    )
    # A rule without a bias leaves a checkpoint's as it is: without it, the model would be another.
    settings[BIAS] = balancer.biased or bool(said[BIAS] if BIAS in said else has_bias(saved))

    histogram = balancer.statistics()
    if isinstance(histogram, ScoreHistogram) and settings[SCORES] == "sigmoid" and not terms:
        settings |= {
            KIND: QUANTILE,
            BIAS: False,  # these routers have a bias without it, and refuse it
            "moe_router_quantile_balancing_estimation_scope": "global_batch",
            "moe_router_quantile_balancing_ema": 0.0,
            "moe_router_qb_num_bins": histogram.bins,
        }
    return settings


def losses(values: Values) -> dict[str, float]:
    """Each way of balancing that the flags name, with its coefficient."""
    kinds, coefficients = listed(values.get(KIND)), listed(values.get(COEFFICIENT))
    if coefficients and kinds and len(kinds) != len(coefficients):
        raise UserError(f"{COEFFICIENT} needs one value for each {KIND}: {', '.join(kinds)}.")
    return dict(zip(kinds, coefficients or [0.0] * len(kinds), strict=False))


def has_bias(values: Values) -> bool:
    """Whether routers with these flags have an `expert_bias`."""
    is_global = values.get("moe_router_quantile_balancing_estimation_scope") == "global_batch"
    return bool(values.get(BIAS) or (QUANTILE in listed(values.get(KIND)) and is_global))


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def refuse_contradictions(balancer: Balancer, user: Values, settings: Values, starts_trained: bool) -> None:
    """Refuse the user's flags that `settings`, the result of `router_settings`, do not honour."""
    given, kept = {name: value for name, value in user.items() if value is not None}, losses(settings)
    honoured = {
        name: listed(value) == listed(settings[name]) for name, value in given.items() if name in settings
    }
    if KIND in given:
        idle = [] if "aux_loss" in kept else ["none"]
        honoured[KIND] = set(listed(given[KIND])) <= {*kept, SEQUENCE_LOSS, *idle}
        honoured[COEFFICIENT] = COEFFICIENT not in given or all(
            coefficient == kept.get(kind, 0) for kind, coefficient in losses(given).items()
        )
        if SEQUENCE_LOSS in listed(given[KIND]) and SEQUENCE_LOSS not in kept and COEFFICIENT not in given:
            raise UserError(
                f"megatron.{KIND}={SEQUENCE_LOSS} needs megatron.{COEFFICIENT}. DeepSeek-V3 has 1e-4."
            )
    if given.get(BIAS):
        honoured[BIAS] = balancer.biased or starts_trained
    if given.get(PRE_SOFTMAX) and not honoured[PRE_SOFTMAX]:
        if SCORES not in given:
            raise UserError(f"megatron.{PRE_SOFTMAX} needs megatron.{SCORES}=softmax.")
        honoured[PRE_SOFTMAX] = True  # Megatron's recipes for sigmoid models set it, and it does nothing
    for name in (name for name, is_honoured in honoured.items() if not is_honoured):
        value = ",".join(map(str, listed(given[name])))
        beside = f" Only {KIND}={SEQUENCE_LOSS} goes beside it." if name in (KIND, COEFFICIENT) else ""
        raise UserError(
            f"megatron.{name}={value} contradicts balancer '{balancer.name}', which sets it to "
            f"{settings[name]}. Remove it; the balancer's own settings go under 'balancer:'.{beside}"
        )


def _refuse_other_routing(said: Values, saved: Values) -> None:
    """Refuse a checkpoint whose way of balancing is a part of its routing."""
    if QUANTILE in listed(saved.get(KIND)) and not has_bias(saved):
        raise UserError(
            "The checkpoint was trained with Megatron's micro-batch quantile balancing. No balancer takes "
            "over its bias, qb_beta, so the routing would change."
        )
    if "sinkhorn" in listed(saved.get(KIND)) and "sinkhorn" in listed(said.get(KIND) or "sinkhorn"):
        raise UserError(
            f"The checkpoint was trained with {KIND}=sinkhorn, which weighs experts in a way of its own. To "
            f"go on with top-K routing, set it to none, and choose {SCORES} and {PRE_SOFTMAX}."
        )


def _sequence_coefficient(said: Values, saved: Values, has_own_loss: bool) -> float:
    coefficient, given = losses(saved).get(SEQUENCE_LOSS, 0.0), listed(said.get(COEFFICIENT))
    if KIND in said:
        if SEQUENCE_LOSS not in listed(said[KIND]):
            return 0.0
        coefficient = losses(said)[SEQUENCE_LOSS] if given else coefficient
    elif COEFFICIENT in said and coefficient and not has_own_loss:
        coefficient = given[0] if given else 0.0
    if not (math.isfinite(coefficient) and coefficient >= 0):
        raise UserError(f"{COEFFICIENT} must be finite and not negative, got {coefficient}.")
    return float(coefficient)
