# Its flags are in the preset qwen-next, and its sizes are the paper's, in configs/models/.
architecture: qwen3.8-next
streams: 4
