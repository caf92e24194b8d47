"""The lines of the table, and how they name ranks, times and sizes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

OK, FAILED, NOT_RUN, DOES_NOT_APPLY = "ok", "FAILED", "not run", "n/a"
#: Of a longer list, the rest is only counted.
MOST_NAMED = 4


class Line(NamedTuple):
    name: str
    status: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name:<11}{self.status:<9}" + self.detail.replace("\n", "\n" + " " * 20)


def verdict(name: str, faults: Sequence[str], otherwise: str) -> Line:
    return Line(name, FAILED, listed(faults, "\n")) if faults else Line(name, OK, otherwise)


def listed(items: Sequence[str], separator: str = ", ", most: int = MOST_NAMED) -> str:
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])


def name_ranks(ranks: Iterable[int], hosts: Sequence[str]) -> str:
    """As in `ranks 8-15, 17 on node2, node3`."""
    ranks = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    where = list(dict.fromkeys(hosts[rank] for rank in ranks))
    return f"rank{'s' * (len(ranks) > 1)} {listed(spans, most=8)} on {listed(where)}"


def by_value[T: Hashable](values: Mapping[int, T]) -> list[tuple[T, list[int]]]:
    """Each value with the ranks that have it, the commonest first."""
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    return sorted(ranks.items(), key=lambda entry: -len(entry[1]))


def figure(value: float) -> str:
    """Three digits, or all that stand before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    units = ((86_400, "days"), (3600, "hours"), (60, "minutes"))
    size, unit = next((entry for entry in units if seconds >= 2 * entry[0]), (1, "s"))
    return f"{figure(seconds / size)} {unit}"


def size(count: float) -> str:
    shift, unit = next((entry for entry in ((40, "TiB"), (30, "GiB")) if count >= 1 << entry[0]), (20, "MiB"))
    return f"{figure(count / (1 << shift))} {unit}"
