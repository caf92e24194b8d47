"""Train through `idbal train`'s own code, on a model small enough to take a second."""

import os
from pathlib import Path

from megatron_patches import load_run
from megatron_patches.errors import UserError
from tests.support.ranks import Ranks

MICRO = str(Path(__file__).with_name("micro.yaml"))
DEVICE = "cuda" if os.environ.get("IDBAL_TEST_GPU") else "cpu"

TP, PP, CP, EP = (
    f"megatron.{kind}_parallel_size=2"
    for kind in ("tensor_model", "pipeline_model", "context", "expert_model")
)


def start(folder, *overrides, config=MICRO, probe=None, **options):
    """`probe` is a picklable object with Megatron's callback methods; its `result` comes back."""
    return Ranks(_train, config, [f"run.dir={folder}", f"device={DEVICE}", *overrides], probe, **options)


def train(folder, *overrides, **options):
    return start(folder, *overrides, **options).wait()


def trained(folder, *overrides, **options):
    train(folder, *overrides, **options).ok()
    return load_run(folder)


def as_callback(probe):
    from megatron.training.callbacks import Callback

    events = {name: staticmethod(getattr(probe, name)) for name in dir(probe) if name.startswith("on_")}
    return type("Probe", (Callback,), events)()


def routers(context):
    return [
        module
        for chunk in context.model
        for name, module in chunk.named_modules()
        if name.endswith(".router")
    ]


def _train(config, overrides, probe):
    from megatron_patches.config import load_config
    from megatron_patches.train.launch import train

    try:
        train(load_config(config, overrides), lambda: [as_callback(probe)] if probe else [])
    except UserError as error:
        print(f"Error: {error}", flush=True)
        os._exit(1)
    return getattr(probe, "result", None)
