"""Find, check, repair and read Megatron's checkpoints."""
