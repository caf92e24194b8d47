"""Load balancing for very sparse Mixture-of-Experts pretraining on Megatron.

Importing the package patches nothing and loads neither torch nor Megatron.
"""

from megatron_patches.runs.store import Run, load_run

__version__ = "0.1.0"
__all__ = ["Run", "load_run"]
