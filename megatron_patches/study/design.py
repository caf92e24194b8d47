"""The study's scenarios and arms, each as overrides of one config."""

from typing import Any

from megatron_patches.config import Config
from megatron_patches.config.values import convert
from megatron_patches.errors import UserError

STANDARD, CONTINUED, LONG, MUON = "standard", "continued", "long", "muon"
FROM_SCRATCH = (STANDARD, "high-lr", "top-10")
#: Scenarios that run only if `--only` names them.
APART = (LONG, MUON)
HIGH_LR, LONGER = 2.3, 5
OURS = "adaptive"
#: What `adaptive` is measured against.
RIVALS = ("id", "quantile")
#: Losses are paired with this arm's of the same seed, and continued pretraining starts from it.
BASELINE = "id"
ABLATIONS = {
    "adaptive-no-look-ahead": "look_ahead=false",
    "adaptive-no-trend": "trend=false",
    "adaptive-fixed-rate": "rate=0.4",  # the geometric middle of its range
    "adaptive-no-calibration": "calibration=0",
}

Arms = dict[str, list[str]]


def _id(ki: float, kd: float) -> list[str]:
    return ["balancer=id", f"balancer.ki={ki}", f"balancer.kd={kd}"]


def _defaults(*names: str) -> Arms:
    return {name: [f"balancer={name}"] for name in names}


def design(config: Config) -> dict[str, Arms]:
    """For each scenario, the overrides of each arm. Continued pretraining also needs data and a start."""
    lr, steps = _flag(config, "lr", float), LONGER * _flag(config, "train_iters", int)
    min_lr = convert(config.megatron.get("min_lr") or 0, float, "megatron.min_lr")
    main, gains = _defaults(OURS, *RIVALS), {"id-half": _id(3e-3, 3e-3), "id-double": _id(12e-3, 12e-3)}
    ablations = {arm: [f"balancer={OURS}", f"balancer.{setting}"] for arm, setting in ABLATIONS.items()}
    papers = _defaults("sign", "aux_loss") | gains | {"id-kd0": _id(6e-3, 0)}
    scenarios: dict[str, tuple[dict[str, Any], Arms]] = {
        STANDARD: ({}, main | papers | ablations),
        "high-lr": ({"lr": f"{HIGH_LR * lr:.6g}", "min_lr": f"{HIGH_LR * min_lr:.6g}"}, main),
        "top-10": ({"moe_router_topk": 10}, main),
        CONTINUED: (  # as in the paper, at the rate at which pretraining ended
            {"lr": min_lr or lr / 10, "lr_decay_style": "constant", "lr_warmup_iters": 0},
            main | _defaults("frozen") | {"id-slow": _id(6e-6, 6e-6)},
        ),
        LONG: (
            {"train_iters": steps, "lr_decay_iters": steps, "eval_interval": steps // 5, "eval_iters": 16},
            _defaults(OURS, BASELINE),
        ),
        MUON: ({"optimizer": "muon"}, main | gains),
    }
    return {
        name: {
            arm: [f"megatron.{k}={value}" for k, value in flags.items()] + own for arm, own in arms.items()
        }
        for name, (flags, arms) in scenarios.items()
    }


def _flag(config: Config, name: str, kind: type) -> Any:
    if config.megatron.get(name) is None:
        raise UserError(f"The study needs megatron.{name} in its config.")
    return convert(config.megatron[name], kind, f"megatron.{name}")
