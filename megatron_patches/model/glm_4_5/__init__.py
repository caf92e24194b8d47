"""GLM-4.5: grouped attention with a bias and partial RoPE, and the MoE layers of DeepSeek-V3."""
