"""`idbal check`: try a config on the ranks that will train it, and print what works and what it costs.

Megatron's globals allow one job a process. So each rank's own process imports no Megatron and starts no CUDA:
it forks a child for each stage, and watches it.
"""
