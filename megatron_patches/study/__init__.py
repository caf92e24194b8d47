"""`idbal study`: every balancer in every scenario, over several seeds, through `idbal train`."""

from megatron_patches.study.command import run_study

__all__ = ["run_study"]
