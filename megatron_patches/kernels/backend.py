"""When the Triton kernels run."""

import torch
from torch import Tensor


def uses_triton(x: Tensor) -> bool:
    """On a GPU in half precision. Everything else takes the torch reference."""
    return x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)
