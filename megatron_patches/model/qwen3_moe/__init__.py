"""Qwen3-MoE: grouped attention with QK-norm, and routed experts alone."""
