"""The adapters for training loops other than Megatron's `pretrain`, and for each kind of router."""
