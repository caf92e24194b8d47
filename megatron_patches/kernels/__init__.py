"""Tensor functions of the fast path. Each has one torch reference, which is also the CPU path.

Shapes in names: T tokens, K experts a token, A = T * K assignments, E experts, H hidden size,
F expert width, V vocabulary, S residual streams.
"""
