"""Name the nodes whose processors or links are much slower than the others'."""

from collections.abc import Sequence

from megatron_patches.check import links
from megatron_patches.check.lines import DOES_NOT_APPLY, Line, figure, name_ranks, verdict

_UNITS = {links.PRODUCTS: (1e12, "TFLOP/s"), links.HOST: (1e6, "million loops/s")}


def judge(measured: Sequence[links.Measured], nodes: links.Groups, hosts: Sequence[str], gpu: bool) -> Line:
    faults, usual_rates = [], []
    for kind in links.TIMED:
        seconds = [rank.seconds.get(kind) for rank in measured]
        usual, slow = links.slow_ranks(kind, seconds, gpu)
        if not usual:
            continue
        amount = max(rank.amounts.get(kind, 0) for rank in measured)
        usual_rates.append(f"{kind} {_rate(kind, amount / usual)}")
        for number, node in enumerate(nodes):
            if ranks := [rank for rank in node if rank in slow]:
                worst = max(seconds[rank] or 0 for rank in ranks)
                faults.append(
                    f"node {number} is slow ({name_ranks(ranks, hosts)}): {kind} "
                    f"{_rate(kind, amount / worst)}, against {_rate(kind, amount / usual)}"
                )
    rates = ", ".join(usual_rates)
    if len(measured) == 1:
        return Line("slow nodes", DOES_NOT_APPLY, f"one rank has none to compare with; {rates}")
    return verdict("slow nodes", faults, f"none; the median rank: {rates}")


def _rate(kind: str, per_second: float) -> str:
    scale, unit = _UNITS.get(kind, (1e9, "GB/s"))
    return f"{figure(per_second / scale)} {unit}"
