"""Copy a step's results to the host without waiting for the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class AsyncHostCopy:
    """Starts a copy, and delivers it as NumPy arrays when it has arrived, at the latest a step later."""

    def __init__(self) -> None:
        self._pending: tuple[Callable[..., None], dict[str, Tensor], Any] | None = None

    def send(self, deliver: Callable[..., None], **tensors: Tensor) -> None:
        self.wait()
        copies = {name: tensor.detach().to("cpu", non_blocking=True) for name, tensor in tensors.items()}
        arrived = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            arrived = torch.cuda.Event()
            arrived.record()
        self._pending = (deliver, copies, arrived)
        self.poll()

    def poll(self) -> None:
        if self._pending is not None and self._has_arrived(self._pending[2]):
            (deliver, copies, _), self._pending = self._pending, None
            deliver(**{name: copy.numpy() for name, copy in copies.items()})

    def wait(self) -> None:
        if self._pending is not None and not self._has_arrived(self._pending[2]):
            self._pending[2].synchronize()
        self.poll()

    @staticmethod
    def _has_arrived(event: Any) -> bool:
        return event is None or event.query()
