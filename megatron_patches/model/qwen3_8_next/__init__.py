"""Qwen3.8-Next, the paper's model: Qwen3-Next with the gated residual and a sigmoid DeltaNet gate."""
