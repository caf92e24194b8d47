"""From a config to a call of Megatron's `pretrain`."""
