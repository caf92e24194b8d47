"""From the name that a config gives a rule to its class, and back."""

import pkgutil
import sys
from pathlib import Path

from megatron_patches.balancers.adaptive import AdaptiveBalancer
from megatron_patches.balancers.base import Balancer
from megatron_patches.balancers.id import IDBalancer
from megatron_patches.balancers.quantile import QuantileBalancer
from megatron_patches.balancers.rms import RMSBalancer
from megatron_patches.balancers.sign import SignBalancer
from megatron_patches.balancers.smebu import SMEBUBalancer
from megatron_patches.balancers.static import AuxLossBalancer, FrozenBalancer, NoBalancer
from megatron_patches.errors import UserError, unknown

DEFAULT_BALANCER = IDBalancer()
BALANCERS: dict[str, type[Balancer]] = {
    rule.name: rule
    for rule in (
        *(IDBalancer, AdaptiveBalancer, SignBalancer, QuantileBalancer, SMEBUBalancer, RMSBalancer),
        *(AuxLossBalancer, FrozenBalancer, NoBalancer),
    )
}
#: Settings that run folders of releases up to 0.4.0 hold, for parts that a rule no longer has.
REMOVED_SETTINGS = {"adaptive": ("within_step", "feed_forward", "unit")}


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def find_balancer(name: str) -> type[Balancer]:
    """One of ours, or the class at `package.module.Class`, which may lie in the working folder."""
    if not is_import_path(name):
        if name not in BALANCERS:
            own = " For a rule of your own, give its import path: my_rules.MyBalancer."
            raise UserError(f"{unknown('balancer', name, BALANCERS)}{own}")
        return BALANCERS[name]
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as under `python -m`, so that `idbal` and torchrun agree
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the balancer '{name}': {error}. Write it as module.Class, with the module in "
            "the working folder or on PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Balancer)):
        raise UserError(f"The balancer '{name}' is not a subclass of megatron_patches.balancers.Balancer.")
    return found


def config_name(rule: Balancer) -> str:
    """The name under which `find_balancer` finds this rule's class."""
    kind = type(rule)
    return rule.name if BALANCERS.get(rule.name) is kind else f"{kind.__module__}.{kind.__qualname__}"
