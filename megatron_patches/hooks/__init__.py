"""The only place where balancing meets Megatron: count, reduce, commit, checkpoint."""

from megatron_patches.hooks.callback import BalancerCallback

__all__ = ["BalancerCallback"]
