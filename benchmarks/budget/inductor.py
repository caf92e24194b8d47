"""A `torch.compile` back end that counts the kernels which Inductor would launch on an H100.

Dynamo, the partitioner and Inductor's scheduler are the real ones. Its pattern passes are left out,
and nothing is generated or run.
"""

import functools

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only


def counting_backend(tally):
    def compiler(graph, _):
        kernels = functools.cache(functools.partial(_schedule, graph))

        def run(*args):
            with _disable_current_modes():
                found = kernels(tree_map_only(torch.Tensor, _Layout.of, args))
            for name, moved in found:
                tally.launch(name, moved)
            with tally.pause():
                return graph(*args)

        return make_boxed_func(run)

    return aot_autograd(
        fw_compiler=compiler,
        decompositions=select_decomp_table(),
        partition_fn=functools.partial(min_cut_rematerialization_partition, compiler="inductor"),
    )


class _Layout(tuple):
    @classmethod
    def of(cls, tensor):
        return cls((tensor.shape, tensor.stride(), tensor.dtype, "cuda" if tensor.is_meta else "cpu"))

    def empty(self):
        return torch.ops.aten.empty_strided(*self[:2], dtype=self[2], device=self[3])


class _OnCuda(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cuda", 0), (args, kwargs))
        return super().call_function(target, args, kwargs)


def _schedule(graph, arguments):
    """Each kernel's name and bytes."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode, torch.no_grad():
        tensors = [argument.empty() for argument in arguments if isinstance(argument, _Layout)]

        def with_constants(*tensors):
            rest = iter(tensors)
            results = _OnCuda(graph).run(*(next(rest) if isinstance(a, _Layout) else a for a in arguments))
            return [result for result in results if isinstance(result, torch.Tensor)]

        traced = make_fx(with_constants, select_decomp_table())(*tensors)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()), torch.no_grad():
        lowering = GraphLowering(traced, tensors, shape_env=mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*tensors)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            return [
                (
                    "compiled mm" if node.is_extern() else "compiled kernel",
                    node.get_read_write_buffers_sizes(),
                )
                for node in lowering.scheduler.nodes
                if not isinstance(node, scheduler.NopKernelSchedulerNode)
            ]
