"""The study's scenarios and arms, each as overrides of one config."""

from typing import Any

from megatron_patches.config import Config
from megatron_patches.config.values import convert
from megatron_patches.errors import UserError

STANDARD, CONTINUED = "standard", "continued"
FROM_SCRATCH = (STANDARD, "high-lr", "top-10")
HIGH_LR = 2.3
#: Every arm of continued pretraining starts from this arm of the standard scenario, with the same seed.
PRETRAINED_BY = "id"
#: What `adaptive` is measured against. None of them depends on the number of micro-batches.
RIVALS = ("id", "id-half", "id-double", "quantile")
ONE_BATCH = "adaptive-one-batch"

Arms = dict[str, list[str]]


def _id(ki: float, kd: float) -> list[str]:
    return ["balancer=id", f"balancer.ki={ki}", f"balancer.kd={kd}"]


def _defaults(*names: str) -> Arms:
    return {name: [f"balancer={name}"] for name in names}


_SWEEP = {"id-half": _id(3e-3, 3e-3), "id-double": _id(12e-3, 12e-3)}
_ID_ABLATIONS = {
    f"id-ki{ki}-kd{kd}": _id(ki / 1000, kd / 1000) for ki, kd in ((3, 0), (6, 0), (9, 0), (6, 3), (6, 12))
}
_ADAPTIVE_ABLATIONS = {
    f"adaptive-{name}": ["balancer=adaptive", f"balancer.{setting}"]
    for name, setting in {
        "no-calibration": "calibration=0",
        "no-within-step": "within_step=false",
        "no-feed-forward": "feed_forward=false",
        "no-trend": "trend=false",
        "fixed-rate": "rate=0.4",  # the geometric middle of its range
        "fixed-unit": "unit=0.015",  # about what it measures at the start of `study`
    }.items()
}


def design(config: Config) -> dict[str, Arms]:
    """For each scenario, the overrides of each arm. Continued pretraining also needs data and a start."""
    lr, batch = _flag(config, "lr", float), _flag(config, "global_batch_size", int)
    min_lr = convert(config.megatron.get("min_lr") or 0, float, "megatron.min_lr")
    main = _defaults("adaptive", "id", "quantile", "sign", "aux_loss") | _SWEEP
    main[ONE_BATCH] = ["balancer=adaptive", f"megatron.micro_batch_size={batch}"]
    # As in the paper, at the rate at which pretraining ended.
    constant = [
        f"megatron.lr={min_lr or lr / 10}",
        "megatron.lr_decay_style=constant",
        "megatron.lr_warmup_iters=0",
    ]
    scenarios: dict[str, tuple[list[str], Arms]] = {
        STANDARD: ([], main | _defaults("smebu", "rms") | _ID_ABLATIONS | _ADAPTIVE_ABLATIONS),
        "high-lr": ([f"megatron.lr={HIGH_LR * lr:.6g}", f"megatron.min_lr={HIGH_LR * min_lr:.6g}"], main),
        "top-10": (["megatron.moe_router_topk=10"], main),
        CONTINUED: (
            constant,
            _defaults("adaptive", "id", "quantile", "sign", "frozen") | {"id-slow": _id(6e-6, 6e-6)},
        ),
    }
    return {
        name: {arm: shared + own for arm, own in arms.items()} for name, (shared, arms) in scenarios.items()
    }


def _flag(config: Config, name: str, kind: type) -> Any:
    if config.megatron.get(name) is None:
        raise UserError(f"The study needs megatron.{name} in its config.")
    return convert(config.megatron[name], kind, f"megatron.{name}")
