"""Decide from the ranks' reports whether the job has stalled, and which ranks hold it up."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from megatron_patches.train.watchdog.link import BEAT, Report, just_before

#: How many ranks are named, and show their stacks.
NAMED = 3
#: What has been silent for this long, when the job is found to have stalled, is not merely busy.
_SILENT = 4 * BEAT


@dataclass
class RankState:
    #: Empty until its monitor has joined.
    node: str = ""
    report: Report = field(default_factory=Report)
    #: When the rank last reported, and when its monitor last did.
    reported_at: float = 0
    heard_at: float = 0
    #: Since when a signal or a debugger has held it.
    stopped_at: float | None = None


class Stall(NamedTuple):
    cause: str
    ranks: list[int]
    #: False if `ranks` only stand out from the others.
    is_certain: bool


class Stalls:
    """`patience` is how long a node may be silent or a rank stopped, in seconds."""

    def __init__(self, ranks: int, patience: float) -> None:
        self.ranks, self._patience = [RankState() for _ in range(ranks)], patience
        self._last_event_at = self._last_excuse_at = 0.0

    def hear(self, rank: int, now: float, report: Report | None, is_stopped: bool) -> None:
        state = self.ranks[rank]
        state.heard_at, state.stopped_at = now, (state.stopped_at or now) if is_stopped else None
        if report is not None:
            if report.events != state.report.events:
                self._last_event_at = now
            state.report, state.reported_at = report, now

    def find(self, now: float) -> Stall | None:
        return self.blame(now) if self._is_overdue(now) else None

    def _is_overdue(self, now: float) -> bool:
        # A silent rank's last report may be from a save that the others have since left.
        latest = self._latest().events
        reports = [
            s.report for s in self.ranks if s.report.events == latest or now - s.reported_at <= _SILENT
        ]
        allowed = [report.allowed for report in reports if report.allowed is not None]
        if len(allowed) < len(reports):  # one rank that saves or compiles holds up all, and may
            self._last_excuse_at = now
        elif now - max(self._last_event_at, self._last_excuse_at) > max(allowed):
            return True
        # Where no rank waits, no collective times out: the file system may hang for all of them.
        if now - self._last_event_at > 2 * max(report.timeout for report in reports):
            return True
        for state in self.ranks:
            # Imports from a busy file system can keep ranks minutes apart.
            patience = self._patience if state.node else 3 * self._patience
            if now - (state.stopped_at or state.heard_at) > patience:
                return True
        return any(report.waited >= just_before(report.timeout) for report in reports)

    def _latest(self) -> Report:
        return max((state.report for state in self.ranks), key=lambda report: report.events)

    def blame(self, now: float) -> Stall:
        """Name the ranks that do not wait for others, with the surest signs first."""
        signs: dict[str, list[int]] = {sign: [] for sign in _SIGNS}
        for rank, state in enumerate(self.ranks):
            signs[_sign(state, now)].append(rank)
        waiting = signs.pop(_WAITS)
        sign, ranks = next(((sign, ranks) for sign, ranks in signs.items() if ranks), (_WAITS, waiting))
        quiet = f"No rank has got on for {now - self._last_event_at:.0f} s"
        if sign in (_WAITS, _BUSY) and len(ranks) == len(self.ranks) > 1:
            return self._by_place(quiet, sign)
        names = "; ".join(self._describe(rank, sign) for rank in ranks[:NAMED])
        more = f"; and {len(ranks) - NAMED} more" if len(ranks) > NAMED else ""
        others = f", and {len(waiting)} of {len(self.ranks)} wait" if waiting else ""
        return Stall(f"{names}{more}. {quiet}{others}.", ranks[:NAMED], is_certain=True)

    def _describe(self, rank: int, sign: str) -> str:
        state = self.ranks[rank]
        if not state.node:
            return f"rank {rank} {sign}"
        detail = f"it is at {state.report.place}" if sign == _BUSY else f"it {sign}"
        doing = (state.report if sign == _BUSY else self._latest()).doing
        return f"rank {rank} on {state.node} has stalled while {doing}: {detail}"

    def _by_place(self, quiet: str, sign: str) -> Stall:
        places = defaultdict(list)
        for rank, state in enumerate(self.ranks):
            places[state.report.place].append(rank)
        rarest = sorted(places.items(), key=lambda item: len(item[1]))[:NAMED]
        listed = "; ".join(
            f"rank {ranks[0]} on {self.ranks[ranks[0]].node}"
            + (f" and {len(ranks) - 1} more" if ranks[1:] else "")
            + f" at {place}"
            for place, ranks in rarest
        )
        guess = "Every rank waits: suspect the network or a GPU" if sign == _WAITS else "No rank waits"
        cause = f"the job has stalled while {self._latest().doing}. {quiet}. {guess}. Places: {listed}."
        return Stall(cause, [ranks[0] for _, ranks in rarest], is_certain=False)


# A rank may also hold the GIL in a call that waits for the GPU, and so for another rank. That sign is last.
_SIGNS = _ABSENT, _UNREACHABLE, _STOPPED, _BUSY, _HOLDS_GIL, _WAITS = (
    "has never joined the others",
    "does not answer, nor does its node",
    "is stopped, by a signal or a debugger",
    "is busy",
    "is in native code that holds the GIL",
    "waits",
)


def _sign(state: RankState, now: float) -> str:
    if not state.node:
        return _ABSENT
    if now - state.heard_at > _SILENT:
        return _UNREACHABLE
    if state.stopped_at is not None:
        return _STOPPED
    if now - state.reported_at > _SILENT:
        return _HOLDS_GIL
    return _WAITS if state.report.waited else _BUSY
