"""Load balancing for very sparse Mixture-of-Experts pretraining, on Megatron or in any training loop.

Importing the package patches nothing and loads neither torch nor Megatron.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_patches.integrations.attachment import attach
    from megatron_patches.runs.store import Run, load_run

__version__ = "0.5.0"
__all__ = ["Run", "attach", "load_run"]


def __getattr__(name: str) -> Any:
    """Import a public name on first use: NumPy alone is a third of `idbal --help`'s time."""
    if name not in __all__:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    module = "integrations.attachment" if name == "attach" else "runs.store"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
