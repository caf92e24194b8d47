"""Whole training steps of one rank. See `python -m benchmarks.step --help`."""
