"""Imported once by the fork server. It applies none of our patches: each rank does that itself."""

import argparse
import functools
import gc
import importlib
import inspect
import os
import sys
import warnings

warnings.simplefilter("ignore")
if os.environ.get("IDBAL_TEST_GPU"):
    import torch  # Megatron's imports may start CUDA, which does not survive a fork
else:
    for library in ("transformer_engine", "apex", "amp_C", "fla"):
        sys.modules.setdefault(library, None)
    import megatron.core.tokenizers.text  # imports transformers: half of a short run's time
    import megatron.training.arguments
    import megatron.training.datasets.providers
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp

    torch.compile(lambda: None)  # loads the compiler's modules
    # Megatron reads its configs' source for help texts each time that it builds its parser.
    inspect.getsource = functools.cache(inspect.getsource)
    megatron.training.arguments.add_megatron_arguments(argparse.ArgumentParser())
for part in (
    "config",
    "data.selection",
    "data.builtin",
    "loggers.console",
    "loggers.dashboards",
    "checkpoint.find",
):
    importlib.import_module(f"megatron_patches.{part}")
gc.freeze()
