"""The Qwen-Next layer spec, and the modules that Megatron lacks."""
