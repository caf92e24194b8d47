"""Watch each step's signals, and say when routing goes wrong and what to change."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_patches.runs.metrics import Array
from megatron_patches.runs.store import router_names

#: Steps in a row for which a condition must hold.
PATIENCE = {"collapse": 5, "oscillation": 8, "dead experts": 1, "swamped scores": 5}
COLLAPSE_SHARE = 0.5
OSCILLATION_CORRELATION = -0.1
OSCILLATION_FLOORS = 8
DEAD_SHARE = 0.02
#: Tokens that an average expert must get in a window before one with none counts as dead.
DEAD_EVIDENCE = 30
SWAMPING_SPAN = 1.0


@dataclass(frozen=True)
class Alarm:
    kind: str
    step: int
    message: str


class Alarms:
    """Each kind fires when it begins, and again only after `window` quiet steps."""

    def __init__(self, info: dict[str, Any], balancer: str, gains: tuple[str, ...], window: int) -> None:
        self.names, self.experts, self.topk = router_names(info), info["experts"], info["topk"]
        self.balancer, self.window = balancer, window
        self.gains = " and ".join(f"balancer.{gain}" for gain in gains)
        self.streaks = {kind: np.zeros(len(self.names), int) for kind in PATIENCE}
        self.quiet_from = dict.fromkeys(PATIENCE, 0)

    def check(self, record: Any) -> list[Alarm]:
        step, alarms = int(record["step"]), []
        for kind, (holds_R, severity_R) in self._conditions(record).items():
            self.streaks[kind] = (self.streaks[kind] + 1) * holds_R
            affected = np.flatnonzero(self.streaks[kind] >= PATIENCE[kind])
            if len(affected) == 0:
                continue
            if step >= self.quiet_from[kind]:
                router = affected[severity_R[affected].argmax()]
                others = f" and {len(affected) - 1} more" if len(affected) > 1 else ""
                place = f"{kind} in {self.names[router]}{others} at step {step}"
                alarms.append(Alarm(kind, step, f"{place}: {self._explain(kind, record, router)}"))
            self.quiet_from[kind] = step + self.window
        return alarms

    def _conditions(self, record: Any) -> dict[str, tuple[Array, Array]]:
        maxvio, floor, span = record["maxvio"], record["maxvio_floor"], record["bias_span"]
        ceiling = self.experts / self.topk - 1
        swinging = (record["error_correlation"] < OSCILLATION_CORRELATION) & (record["bias_step"] > 0)
        evident = record["assignments"] * self.window >= DEAD_EVIDENCE * self.experts
        return {
            "collapse": (maxvio > max(COLLAPSE_SHARE * ceiling, 2 * floor), maxvio),
            "oscillation": (swinging & (maxvio > OSCILLATION_FLOORS * floor), maxvio),
            "dead experts": (evident & (record["dead_share"] > DEAD_SHARE), record["dead_share"]),
            "swamped scores": (span > SWAMPING_SPAN, span),
        }

    def _explain(self, kind: str, record: Any, router: int) -> str:
        maxvio, span = record["maxvio"][router], record["bias_span"][router]
        lower = "Raise balancer.rho." if self.balancer == "quantile" else f"Lower {self.gains}."
        stronger = {
            "aux_loss": "Raise balancer.alpha, or use balancer=id.",
            "sign": "Raise balancer.rate, or use balancer=id.",
            "frozen": "Use balancer=id with small gains.",
            "none": "Use balancer=id.",
            "quantile": "Lower balancer.rho or the learning rate, or lengthen its warm-up.",
        }.get(self.balancer, f"Raise {self.gains}, or lower the learning rate.")
        # A bias that jumps and a load that does not persist mean overshoot; otherwise the rule lags.
        overshoots = record["bias_step"][router] > 0.01 and record["error_correlation"][router] < 0.3
        match kind:
            case "collapse":
                share = (maxvio + 1) * self.topk / self.experts
                advice = f"The bias overshoots. {lower}" if overshoots else stronger
                return f"one expert takes {share:.0%} of the tokens (MaxVio {maxvio:.3g}). {advice}"
            case "oscillation":
                return f"the overload moves to other experts at every step (MaxVio {maxvio:.3g}). {lower}"
            case "dead experts":
                dead = round(float(record["dead_share"][router]) * self.experts)
                advice = lower if overshoots or span > SWAMPING_SPAN else stronger
                return f"{dead} experts had no token for {self.window} steps. {advice}"
            case _:
                advice = lower if self.gains else "Use balancer=id."
                return f"the biases span {span:.3g}, more than the scores can. {advice}"
