"""The paper's summaries of a run: Worst, Avg and Last1k, for the backbone and MTP apart."""

from typing import Any

import numpy as np

from megatron_patches.metrics.signals import Array

LAST = 1000


def router_groups(is_mtp: Array) -> dict[str, Array]:
    """The routers of `backbone` and of `mtp`, for each of the two that the model has."""
    return {
        name: np.flatnonzero(mask) for name, mask in (("backbone", ~is_mtp), ("mtp", is_mtp)) if mask.any()
    }


def describe_step(record: Any, is_mtp: Array, last_step: int) -> str:
    """One line about a step. Its MaxVio is the mean over the backbone's routers."""
    routers = next(iter(router_groups(is_mtp).values()))
    return (
        f"step {record['step']}/{last_step}  loss {record['lm_loss']:.3f}  "
        f"MaxVio {record['maxvio'][routers].mean():.2f} (floor {record['maxvio_floor']:.2f})"
    )


class Summary:
    """Summarises step records a few at a time, in constant memory."""

    def __init__(self, is_mtp: Array) -> None:
        self.groups = router_groups(is_mtp)
        self.steps = 0
        self._sums: dict[str, float] = {}
        self._worst: dict[str, float] = {}
        self._recent: dict[str, Array] = {}

    def extend(self, records: Array) -> "Summary":
        if len(records) == 0:
            return self
        self.steps += len(records)
        self._remember("lm_loss", records["lm_loss"][~records["skipped"]])
        for group, routers in self.groups.items():
            for signal in ("maxvio", "minvio"):
                key, values = f"{group}/{signal}", records[signal][:, routers]
                means = values.mean(-1, dtype=np.float64)
                self._sums[key] = self._sums.get(key, 0.0) + float(means.sum())
                self._worst[key] = max(self._worst.get(key, 0.0), float(values.max()))
                self._remember(key, means)
        return self

    def values(self, last: int = LAST) -> dict[str, float]:
        """The summaries, under keys such as `backbone/maxvio_worst` and `lm_loss_last1k`."""
        recent = {key: values[-last:] for key, values in self._recent.items() if len(values)}
        return (
            {f"{key}_worst": worst for key, worst in self._worst.items()}
            | {f"{key}_avg": total / self.steps for key, total in self._sums.items()}
            | {f"{key}_last1k": float(values.mean()) for key, values in recent.items()}
        )

    def _remember(self, key: str, values: Array) -> None:
        self._recent[key] = np.concatenate((self._recent.get(key, np.zeros(0)), values[-LAST:]))[-LAST:]
