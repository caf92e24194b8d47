"""Run Megatron's real training loop without a GPU. It names CUDA in hundreds of places."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from megatron_patches.compat.patch import around, replace

_FACTORIES = (
    *("empty", "zeros", "ones", "full", "tensor", "as_tensor", "arange", "eye", "rand", "randn"),
    *("randint", "empty_like", "zeros_like", "ones_like"),
)
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full")


@functools.cache
def run_without_gpu(device: str = "cpu") -> None:
    """Apply the patches below. With `meta`, models are built without allocating."""
    torch.compiler.set_stance("force_eager")
    import megatron.training  # noqa: F401  (its imports must see the real torch.cuda)

    run_core_without_gpu(device)
    allow_initialisation_without_cuda()


@functools.cache
def run_core_without_gpu(device: str = "cpu") -> None:
    """The patches for a loop over `megatron.core` alone. They fit its versions 0.16 to 0.21."""
    # Megatron compiles its small helpers, which on a CPU takes longer than a whole tiny run.
    torch.compiler.set_stance("force_eager")
    import megatron.core  # noqa: F401  (its imports must see the real torch.cuda)

    send_cuda_tensors_to(torch.device(device))
    fake_cuda_runtime()
    use_cpu_generator_for_cuda_rng()
    report_cuda_tensor_types()
    pass_split_sizes_as_lists()


def send_cuda_tensors_to(target: torch.device) -> None:
    """Put on `target` what Megatron makes on `"cuda"` or `current_device()`, and pin nothing."""

    def moved(device: Any) -> Any:
        return target if type(device) is int or str(device).startswith("cuda") else device

    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = moved(kwargs["device"])
        return original(*args, **kwargs)

    for name in _FACTORIES:
        around(torch, name)(make)
    for name in _METHODS:
        around(torch.Tensor, name)(make)

    @around(torch.Tensor, "to")
    def to(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], int | str | torch.device):
            args = (moved(args[0]), *args[1:])
        return make(original, tensor, *args, **kwargs)

    replace(torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor.to(target))
    replace(torch.Tensor, "pin_memory", lambda tensor, *args, **kwargs: tensor)
    replace(torch.Tensor, "record_stream", _nothing)
    # The model is on its device already, and torch refuses to move a parameter to `meta` in place.
    replace(torch.nn.Module, "cuda", lambda module, device=None: module)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _InertEvent:
    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True


class _InertStream:
    __init__ = wait_stream = wait_event = synchronize = _nothing

    def record_event(self, event: Any = None) -> _InertEvent:
        return _InertEvent()


def fake_cuda_runtime() -> None:
    """Replace streams, events and device queries: on a CPU everything is already in order."""
    stream = _InertStream()
    properties = types.SimpleNamespace(name="CPU", major=9, minor=0, total_memory=1)
    constants = {
        "device_count": 1,  # with 0, Megatron creates no process groups
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
        "current_stream": stream,
        "default_stream": stream,
        "stream": contextlib.nullcontext(),
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "is_current_stream_capturing": False,
        "mem_get_info": (1, 1),
    }
    for name, value in constants.items():
        # Each stand-in is its own function: torch's compiler keys its tables by identity.
        replace(torch.cuda, name, lambda *args, _value=value, **kwargs: _value)
    replace(torch.cuda, "Stream", _InertStream)
    replace(torch.cuda, "Event", _InertEvent)


def use_cpu_generator_for_cuda_rng() -> None:
    """Give the CPU's generator to Megatron's RNG tracker, recompute and checkpoints."""
    from megatron.core.tensor_parallel import random

    def get_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    def set_state(original: Callable[..., Any], new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        torch.set_rng_state(new_state)

    replace(torch.cuda, "get_rng_state", get_state)
    replace(torch.cuda.random, "get_rng_state", get_state)
    replace(torch.cuda, "manual_seed", torch.default_generator.manual_seed)
    around(torch.cuda, "set_rng_state", "new_state")(set_state)
    around(random, "_set_cuda_rng_state", "new_state")(set_state)


def report_cuda_tensor_types() -> None:
    """Make `type()` say `torch.cuda.FloatTensor` or the like, which the optimizers insist on."""

    @around(torch.Tensor, "type")
    def cuda_name(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        return "torch.cuda." + result.rpartition(".")[2] if isinstance(result, str) else result


def allow_initialisation_without_cuda() -> None:
    """Pass `allow_no_cuda` to Megatron's initialisation, which `pretrain` cannot."""
    from megatron.training import training

    @around(training, "initialize_megatron", "allow_no_cuda")
    def initialize(original: Callable[..., Any], **kwargs: Any) -> Any:
        return original(allow_no_cuda=True, **kwargs)


def pass_split_sizes_as_lists() -> None:
    """Turn an all-to-all's sizes into integers, which the dispatcher does only on a GPU."""

    @around(torch.distributed, "all_to_all_single", "output", "input")
    def exchange(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for key in ("output_split_sizes", "input_split_sizes"):
            if isinstance(kwargs.get(key), torch.Tensor):
                kwargs[key] = kwargs[key].tolist()
        return original(*args, **kwargs)
