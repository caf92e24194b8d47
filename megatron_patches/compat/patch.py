"""How a patch is applied, and how it notices that its target has changed."""

import functools
import inspect
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from megatron_patches.errors import UserError

MEGATRON_VERSION = "0.21.0"


def require_supported_megatron() -> None:
    """Refuse any other megatron-core than ours, for all that relies on its `pretrain` or its internals.

    It checks the Megatron that is imported, which in a Megatron-LM checkout is not the installed one.
    """
    try:
        from megatron.core import __version__ as found
    except Exception:  # another version need not even import here
        if (found := version("megatron-core")) == MEGATRON_VERSION:
            raise
    if found.split("+")[0] != MEGATRON_VERSION:
        raise UserError(
            f"megatron-core {found} is not supported: this needs megatron-core {MEGATRON_VERSION}. Run "
            f"`pip install megatron-core=={MEGATRON_VERSION}`, or keep your version and use `attach`."
        )


def require_supported_megatron_installed() -> None:
    """The same check for a process that only starts others. It imports Megatron only to refuse it."""
    if version("megatron-core") != MEGATRON_VERSION:
        require_supported_megatron()


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute that must already exist."""
    _target(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str, *parameters: str) -> Callable[[Callable[..., Any]], None]:
    """Decorator: calls of `owner.name(...)` become `decorated(original, ...)`.

    `parameters` are the leading parameters that the patch relies on.
    """
    original = _target(owner, name)
    if parameters and tuple(inspect.signature(original).parameters)[: len(parameters)] != parameters:
        raise _changed(owner, name, f"no longer starts with the parameters {parameters}")

    def install(patch: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return patch(original, *args, **kwargs)

        setattr(owner, name, patched)

    return install


def _target(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _changed(owner, name, "no longer exists")
    return getattr(owner, name)


def _changed(owner: Any, name: str, how: str) -> RuntimeError:
    versions = f"torch {version('torch')}, megatron-core {version('megatron-core')}"
    return RuntimeError(f"Cannot patch {owner.__name__}.{name}: it {how} ({versions}).")
