# Its flags are in the preset qwen-next.
architecture: qwen3-next
