"""What one micro-batch asks of a GPU, counted without one. See `python -m benchmarks.budget --help`."""
