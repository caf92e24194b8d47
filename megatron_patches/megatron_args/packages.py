"""The optional packages that Megatron's flags need. Megatron notices a missing one late, or not at all."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from megatron_patches.errors import UserError
from megatron_patches.megatron_args.flags import Flags, with_defaults

#: A flag that is on, the module that it needs, and the package that has it.
_OF_SWITCHES = (
    ("tensorboard_dir", "tensorboard", "tensorboard"),
    ("log_energy", "pynvml", "nvidia-ml-py"),
    ("enable_msc", "multistorageclient", "multi-storage-client"),
    ("enable_ft_package", "nvidia_resiliency_ext", "nvidia-resiliency-ext"),
    ("gdn_pre_gated_delta_rule_fusion", "causal_conv1d", "causal-conv1d"),
    ("moe_enable_deepep", "deep_ep", "DeepEP"),
    ("logits_save_directory", "zstandard", "zstandard"),
    ("logits_load_directory", "zstandard", "zstandard"),
)


class Need(NamedTuple):
    flag: str
    package: str
    is_met: bool
    #: A setting that needs no package.
    instead: str


def needs(user: Flags) -> Iterator[Need]:
    """What the user's flags need, and whether this Python has it."""
    args = with_defaults(user)
    for flag, module, package in _OF_SWITCHES:
        if user.get(flag):
            yield Need(flag, package, _has(module), f"megatron.{flag}=null")
    if args.moe_token_dispatcher_type == "flex" and args.moe_flex_dispatcher_backend != "ncclep":
        instead = "megatron.moe_token_dispatcher_type=alltoall"
        yield Need("moe_token_dispatcher_type", "DeepEP", _has("deep_ep"), instead)
    if user.get("object_storage_cache_path") and not user.get("enable_msc"):
        yield Need("object_storage_cache_path", "boto3", _has("boto3"), "data=FOLDER, with a local copy")


def refuse_missing(user: Flags) -> None:
    for flag, package, is_met, instead in needs(user):
        if not is_met:
            raise UserError(
                f"megatron.{flag}={user[flag]} needs {package}, which is not installed. "
                f"Install it, or set {instead}."
            )


def _has(module: str) -> bool:
    return find_spec(module) is not None
