"""Count launches, waits and bytes while a model runs on meta tensors, by the part of the model."""

import bisect
import contextlib
import math
from collections import Counter, defaultdict

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
GRADIENTS, OTHER = "gradient accumulation", "embedding, MTP input, other"
#: Operators that launch nothing, besides views.
FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "resize_"),
    *("set_", "record_stream", "wait_tensor", "lift_fresh", "unsafe_split", "_record_function_exit"),
}
#: Operators that touch only the rows that they return.
GATHERS = {"index_select", "embedding", "index", "gather"}
#: Operators that take only a shape from their first argument, or overwrite it.
IGNORE_FIRST = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones"}


def on_device(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor) and leaf.is_meta]


def size(tensor):
    """The bytes of the distinct elements."""
    sizes = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size() if tensor.numel() else 0


class Tally(TorchDispatchMode):
    """`assignments` is a layer's tokens times K. Integers read from the device are even shares of it."""

    def __init__(self, assignments):
        super().__init__()
        self.assignments, self.paused = assignments, False
        self.reset()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def reset(self):
        self.parts, self.kernels = defaultdict(Counter), defaultdict(Counter)
        self.launched, self._stack, self._storages = 0, [OTHER], {}
        # Autograd numbers its nodes in order, so the part that made a node is found again by its number.
        self._numbers, self._owners = [0], [OTHER]

    def watch(self, module, part):
        module.register_forward_pre_hook(lambda *_: self._switch([*self._stack, part]))
        module.register_forward_hook(lambda *_: self._switch(self._stack[:-1]))

    def within(self, part, function):
        def watched(*args, **kwargs):
            self._switch([*self._stack, part])
            result = function(*args, **kwargs)
            self._switch(self._stack[:-1])
            return result

        return watched

    def _switch(self, stack):
        self._stack = stack
        self._numbers.append(torch.autograd._get_sequence_nr())
        self._owners.append(stack[-1])

    @property
    def part(self):
        node = torch._C._current_autograd_node()
        if node is None or len(self._stack) > 1:
            return self._stack[-1]
        if node.name().endswith("AccumulateGrad"):
            return GRADIENTS
        return self._owners[bisect.bisect_right(self._numbers, node._sequence_nr()) - 1]

    @contextlib.contextmanager
    def pause(self):
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def launch(self, name, moved):
        self.launched += 1
        self.parts[self.part].update(launches=1, moved=moved)
        self.kernels[self.part][name] += 1

    def wait(self, queued=0):
        """The host waits for a point in the stream, behind which `queued` kernels are launched."""
        self.parts[self.part].update(waits=1, idle=int(not queued))

    def note_saved(self):
        """Call after the forward pass: whatever it allocated that is still alive is kept for the backward."""
        for reference, part in self._storages.values():
            if not reference.expired():
                self.parts[part]["saved"] += torch.UntypedStorage._new_with_weak_ptr(reference.cdata).nbytes()

    def read(self, tensor):
        """Made-up values on the host for a tensor on the device."""
        share = self.assignments // (tensor.shape[-1] if tensor.dim() else 1)
        return torch.full(tensor.shape, 1 if tensor.is_floating_point() else share).to(tensor.dtype)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs = on_device(args, kwargs)
        if inputs and (result := self._to_host(operator, args, kwargs)) is not None:
            return result
        # torch has no meta kernel for a product that is added to a wider type.
        result = kwargs["out"] if operator is aten.addmm.dtype_out else operator(*args, **kwargs)
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        outputs = on_device(result)
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage._cdata not in known:
                self._storages[storage._cdata] = StorageWeakRef(storage), self.part
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if self.paused or is_view or name in FREE or not any(map(size, inputs + outputs)):
            return result
        if name in GATHERS:
            inputs = outputs + inputs[1:]
        elif name in IGNORE_FIRST:
            inputs = inputs[1:]
        elif "out" in kwargs:
            inputs = on_device(args)
        self.launch(name, sum(map(size, inputs + outputs)))
        return result

    def _to_host(self, operator, args, kwargs):
        if operator is aten._local_scalar_dense.default:
            self.wait()
            return self.read(args[0]).item()
        if operator is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            result, blocks = self.read(args[0]).to(kwargs.get("dtype")), not kwargs.get("non_blocking")
        elif operator is aten.copy_.default and not args[0].is_meta:
            result, blocks = args[0].copy_(self.read(args[1])), not any(args[2:])
        else:
            return None
        self.launch("copy to the host", size(result))
        if blocks:
            self.wait()
        return result
