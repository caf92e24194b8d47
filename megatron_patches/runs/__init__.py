"""Metrics, the run folder, wandb and reports. Nothing here imports torch or Megatron."""
