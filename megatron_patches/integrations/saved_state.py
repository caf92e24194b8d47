"""The balancer's state as one string, which travels in the optimizer's parameter groups.

Every way to save an optimizer keeps such a value as it is. A tensor there would be cast, moved or sharded.
"""

import base64
import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from megatron_patches.errors import UserError
from megatron_patches.integrations.optimizers import OptimizerAdapter

KEY = "id_balancing"
FORMAT = 1
#: The value in a live optimizer. torch.distributed.checkpoint loads only the keys that it finds there.
PLACEHOLDER = "attached"


@dataclass(frozen=True)
class SavedState:
    #: Tells this run from others with the same settings.
    run_id: str
    step: int
    tokens: int
    balancer: str
    #: The rule's state, with the biases.
    tensors: dict[str, Tensor]

    def encode(self) -> str:
        tensors = {name: each.to("cpu", copy=True).contiguous() for name, each in self.tensors.items()}
        packed = base64.b64encode(safetensors.torch.save(tensors)).decode()
        return json.dumps({"format": FORMAT} | vars(self) | {"tensors": packed})

    @classmethod
    def decode(cls, text: str) -> "SavedState":
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) == FORMAT:
                return cls(
                    **fields | {"tensors": safetensors.torch.load(base64.b64decode(fields["tensors"]))}
                )
        except (ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError):
            raise UserError(f"The balancer's state in the optimizer ('{KEY}') is damaged.") from None
        raise UserError(
            f"The balancer's state has format {version}; this release reads {FORMAT}. Upgrade it."
        )


class StateSlot:
    """Our key in an optimizer's parameter groups."""

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self.optimizer = optimizer

    def install(self, hooks: ExitStack, encode: Callable[[], str]) -> None:
        """From now on, `state_dict()` holds what `encode` returns."""

        def fill(inner: Any, state_dict: dict[str, Any]) -> None:
            text = encode()
            for group in self.optimizer.state_groups(state_dict["param_groups"]):
                group[KEY] = text

        for inner in self.optimizer.inner:
            hooks.enter_context(inner.register_state_dict_post_hook(fill))

    def loaded(self) -> str | None:
        """The state that a load has put there since the last `put`."""
        return next(
            (group[KEY] for group in self._groups() if group.get(KEY, PLACEHOLDER) != PLACEHOLDER), None
        )

    def put(self, text: str = PLACEHOLDER) -> None:
        for group in self._groups():
            group[KEY] = text

    def fingerprint(self, bias_RE: Tensor) -> str:
        """Names a checkpoint by what it holds without our key. Rounded biases give the same name."""
        rounded = bias_RE.cpu().bfloat16().view(torch.int16).numpy().tobytes()
        return hashlib.sha256(rounded + str(self.optimizer.steps_taken()).encode()).hexdigest()[:16]

    def _groups(self) -> list[dict[str, Any]]:
        optimizer = self.optimizer
        return [group for inner in optimizer.inner for group in optimizer.state_groups(inner.param_groups)]
