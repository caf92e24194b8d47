"""From raw text to Megatron data sets. Nothing here imports torch or Megatron."""
