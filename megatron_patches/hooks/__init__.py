"""The adapter for Megatron's `pretrain`. Importing it refuses any other megatron-core than ours."""

from megatron_patches.compat.patch import require_supported_megatron

require_supported_megatron()

from megatron_patches.hooks.callback import BalancerCallback  # noqa: E402

__all__ = ["BalancerCallback"]
