"""Count, reduce, update and commit, for any trainer. Routers are known only through `RouterCounter`."""

from megatron_patches.balancing.controller import Controller
from megatron_patches.balancing.router_counter import Place, RouterCounter, RouterSums, in_backward

__all__ = ["Controller", "Place", "RouterCounter", "RouterSums", "in_backward"]
