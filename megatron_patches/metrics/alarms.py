"""Watch each step's signals, and say when routing goes wrong and what to change.

docs/metrics.md gives the reason for each threshold.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_patches.balancers import Balancer
from megatron_patches.metrics.signals import Array
from megatron_patches.runs.store import router_names

#: A condition is judged on this many steps, so that a spike raises no alarm.
PATIENCE = 8
#: Of the way from an even load to one expert taking every token.
COLLAPSE_SHARE = 0.5
#: MaxVio summed over a collapse before it is reported: by then the default `ki` has moved a bias across
#: all scores. With few experts, MaxVio cannot be large, and a healthy run needs tens of steps to recover.
COLLAPSE_SUM = 1 / 6e-3
#: Noise worsens 1/4 of the errors in a step, and 1/6 under a rule that corrects all of it at once.
OSCILLATION_WORSENING = 0.04
OSCILLATION_CORRELATION = -0.1
OSCILLATION_MAXVIO = 0.5
#: A mean change of the bias in one step that default gains do not sustain.
LARGE_BIAS_STEP = 0.025
#: Above this correlation, the same experts are overloaded step after step.
LASTING_CORRELATION = 0.3
#: A healthy spike idles a few experts for tens of steps, but none for `LONG_WINDOW`.
DEAD_SHARE, LONG_WINDOW = 0.03, 500
#: Tokens that an average expert must get in a window before one with none counts as dead.
DEAD_EVIDENCE = 30
#: The scores span less than 1; the rest is room for the kick that follows a healthy run's spike.
SWAMPING_SPAN = 1.5

_WATCHED = ("maxvio", "bias_span", "bias_step", "error_correlation", "worsening_share")
_CALMER = "Lower megatron.lr, or raise megatron.lr_warmup_iters."


@dataclass(frozen=True)
class Alarm:
    kind: str
    step: int
    message: str


class Alarms:
    """Raises each kind of alarm when it begins, and again only after `window` quiet steps."""

    def __init__(self, info: dict[str, Any], balancer: Balancer, window: int) -> None:
        self.names, self.experts, self.topk = router_names(info), info["experts"], info["topk"]
        self.balancer, self.window = balancer, window
        self.gains = " and ".join(f"balancer.{gain}" for gain in balancer.gains)
        self.recent: deque[list[Array]] = deque(maxlen=PATIENCE)
        self.collapse_sum_R = np.zeros(len(self.names))
        self.quiet_from: dict[str, int] = {}

    def check(self, record: Any) -> list[Alarm]:
        limit = max(COLLAPSE_SHARE * (self.experts / self.topk - 1), 2 * record["maxvio_floor"])
        self.collapse_sum_R = (self.collapse_sum_R + record["maxvio"]) * (record["maxvio"] > limit)
        self.recent.append([record[signal].copy() for signal in _WATCHED])
        if len(self.recent) < PATIENCE:
            return []
        recent: Array = np.array(self.recent)
        mean, least = (dict(zip(_WATCHED, rows, strict=True)) for rows in (recent.mean(0), recent.min(0)))
        step, alarms = int(record["step"]), []
        for kind, (holds_R, severity_R) in self._conditions(record, mean, least, limit).items():
            affected = np.flatnonzero(holds_R)
            if len(affected) == 0:
                continue
            if step >= self.quiet_from.get(kind, 0):
                router = affected[severity_R[affected].argmax()]
                others = f" and {len(affected) - 1} more" if len(affected) > 1 else ""
                finding = self._finding(kind, float(severity_R[router]))
                advice = self._advice(kind, {signal: values[router] for signal, values in mean.items()})
                message = f"{kind} in {self.names[router]}{others} at step {step}: {finding}. {advice}"
                alarms.append(Alarm(kind, step, message))
            self.quiet_from[kind] = step + max(self.window, PATIENCE) + 1
        return alarms

    def _conditions(
        self, record: Any, mean: dict[str, Array], least: dict[str, Array], collapse_limit: float
    ) -> dict[str, tuple[Array, Array]]:
        """For each kind: the routers in which it holds, and how severe it is in each."""
        collapsed = (least["maxvio"] > collapse_limit) & (self.collapse_sum_R > COLLAPSE_SUM)
        uneven = mean["maxvio"] > max(OSCILLATION_MAXVIO, 2 * record["maxvio_floor"])
        evident = record["assignments"] * self.window >= DEAD_EVIDENCE * self.experts
        tolerated = DEAD_SHARE if self.window < LONG_WINDOW else 0
        return {
            "collapse": (collapsed, mean["maxvio"]),
            "oscillation": (uneven & _overshoots(mean), mean["maxvio"]),
            "dead experts": (evident & (record["dead_share"] > tolerated), record["dead_share"]),
            "swamped scores": (least["bias_span"] > SWAMPING_SPAN, record["bias_span"]),
        }

    def _finding(self, kind: str, severity: float) -> str:
        match kind:
            case "collapse":
                share = (severity + 1) * self.topk / self.experts
                return f"one expert takes {share:.0%} of the tokens (MaxVio {severity:.3g})"
            case "oscillation":
                return f"the overload moves to other experts at every step (MaxVio {severity:.3g})"
            case "dead experts":
                dead = round(severity * self.experts)
                return f"{dead} of {self.experts} experts had no token for {self.window} steps"
            case _:
                return f"the biases span {severity:.3g}, and the scores less than 1"

    def _advice(self, kind: str, mean: dict[str, Any]) -> str:
        """What to change, by whether the rule overshoots, lags, or meets weights that move too fast."""
        lasting = mean["error_correlation"] > LASTING_CORRELATION
        if _overshoots(mean) or mean["bias_step"] > LARGE_BIAS_STEP:
            weaker = self.balancer.if_overshooting or f"Lower {self.gains or 'its gains'}."
            return f"The bias overshoots. {weaker}"
        if self.gains and (mean["bias_span"] > 1 or not lasting):
            return f"The router changes faster than the bias can follow. {_CALMER}"
        return self.balancer.if_lagging or f"Raise {self.gains or 'its gains'}, or lower megatron.lr."


def _overshoots(mean: dict[str, Any]) -> Any:
    """Whether the bias turns errors into their opposites, so that hardly any grows in place."""
    correlation, bias_step = mean["error_correlation"], mean["bias_step"]
    # When a few experts take everything in turn, the correlation is near 0.
    jumps = (correlation < LASTING_CORRELATION) & (bias_step > LARGE_BIAS_STEP)
    swings = (correlation < OSCILLATION_CORRELATION) & (bias_step > 0)
    return (mean["worsening_share"] < OSCILLATION_WORSENING) & (swings | jumps)
