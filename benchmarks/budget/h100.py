"""Make meta tensors take the paths that tensors on an H100 take, and report each launch to a `Tally`."""

import contextlib
import types

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from benchmarks.budget.tally import on_device, size

PROPERTIES = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    warp_size=32,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
)


class Driver:
    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))
    get_benchmarker = staticmethod(lambda: None)
    utils = types.SimpleNamespace(
        get_device_properties=lambda _: {"multiprocessor_count": 132, "max_shared_mem": 227 * 1024}
    )


def pretend(tally):
    """Call it after `run_without_gpu("meta")`, and before fla is imported."""
    triton.runtime.driver.set_active(Driver())
    scheduler.has_triton = lambda: True
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type in ("meta", "cuda"))
    torch.cuda.get_device_properties = CudaInterface.get_device_properties = lambda *_: PROPERTIES
    CudaInterface.get_compute_capability = lambda *_: 90
    torch.cuda.get_device_name = lambda *_: PROPERTIES.name
    torch.cuda.device = lambda *_: contextlib.nullcontext()
    torch.nn.functional.scaled_dot_product_attention = _flash_attention
    _count_triton_launches(tally)
    _count_waits(tally)


def _flash_attention(query, key, value, attn_mask, is_causal, dropout_p, scale, enable_gqa):
    """On meta tensors torch would choose the version that holds all scores."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention
    return attend(query, key, value, dropout_p, is_causal, scale=scale)[0]


def _count_triton_launches(tally):
    def launch(kernel, *args, **kwargs):
        tally.launch(kernel.__name__, sum(map(size, on_device(args, kwargs))))

    JITFunction.run = launch
    Autotuner.run = lambda tuner, *args, **kwargs: tuner.fn.run(
        *args, **kwargs | tuner.configs[0].all_kwargs()
    )


def _count_waits(tally):
    class Event(torch.cuda.Event):
        position = 0

        def record(self, *_):
            self.position = tally.launched

        def synchronize(self):
            tally.wait(queued=tally.launched - self.position)

    def record_event(stream, event=None):
        event = event or Event()
        event.record()
        return event

    tolist = torch.Tensor.tolist
    torch.Tensor.tolist = lambda tensor: tolist(tensor.cpu())
    torch.cuda.Event, torch.cuda.Stream.record_event = Event, record_event
    torch.cuda.synchronize = lambda *_: tally.wait()
    torch.cuda.Stream.synchronize = lambda _: tally.wait()
