"""Imported once by the fork server. It applies no patch: each rank does that itself."""

import os
import sys
import warnings

warnings.simplefilter("ignore")
if os.environ.get("IDBAL_TEST_GPU"):
    import torch  # Megatron's imports may start CUDA, which does not survive a fork
else:
    for library in ("transformer_engine", "apex", "amp_C", "fla"):
        sys.modules[library] = None
    import megatron.training  # noqa: F401
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp

    torch.compile(lambda: None)  # loads the compiler's modules
