"""From a config to Megatron's arguments, and what follows from them."""
