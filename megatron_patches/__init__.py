"""Load balancing for very sparse Mixture-of-Experts pretraining on Megatron.

Importing the package patches nothing and loads neither torch nor Megatron.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_patches.runs.store import Run, load_run

__version__ = "0.3.0"
__all__ = ["Run", "load_run"]


def __getattr__(name: str) -> Any:
    """NumPy is a third of the time that `idbal --help` would take."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    from megatron_patches.runs import store

    return getattr(store, name)
