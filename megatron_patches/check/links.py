"""Send known numbers over the job's links, and time each rank against several partners."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from megatron_patches.check.lines import Line, name_ranks, verdict

#: Sets of ranks that have none in common.
Groups = list[list[int]]

PRODUCTS, HOST = "matrix products", "CPU"
WITHIN, BETWEEN = "links within a node", "links between nodes"
TIMED = (PRODUCTS, HOST, WITHIN, BETWEEN)
#: On GPUs, a rank is slow if it takes this many times as long as the median rank.
SLOW = {PRODUCTS: 1.3, HOST: 3, WITHIN: 2, BETWEEN: 2}
#: The same for all work on CPUs, where other processes also delay any work by this many seconds.
SLOW_ON_A_CPU, CPU_NOISE_SECONDS = 4, 0.05
#: Every partner in a node of eight. Three partners tell a slow node from one that met a slow node.
ROUNDS = {WITHIN: 7, BETWEEN: 3}
#: A larger group gets no all-to-all unless the job runs one: it would connect every pair of its ranks.
LARGEST_ALL_TO_ALL = 128
EXPERT = "expert-parallel"
#: A rank that seems slow is timed again, as many times as this in all.
ATTEMPTS = 3
_REPEATS = 5
_HOST_SECONDS = 0.5


@dataclass
class Measured:
    """One rank's findings."""

    #: The operation, and the ranks that may be at fault.
    wrong: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    #: The least time that each kind of work took, and its bytes or operations.
    seconds: dict[str, float] = field(default_factory=dict)
    amounts: dict[str, float] = field(default_factory=dict)

    def note(self, kind: str, seconds: float, amount: float) -> None:
        self.seconds[kind], self.amounts[kind] = min(seconds, self.seconds.get(kind, seconds)), amount


def tournament(players: int, most_rounds: int) -> list[list[tuple[int, int]]]:
    """Rounds of a round robin, spread over the whole. With an odd number, one player sits out of each."""
    circle = players - 1 + players % 2
    rounds = min(circle, most_rounds) if players > 1 else 0
    return [
        [
            (a, b)
            for step in range(circle // 2 + 1)
            for a, b in [((turn + step) % circle, (turn - step) % circle if step else circle)]
            if b < players
        ]
        for turn in (index * circle // rounds for index in range(rounds))
    ]


def pairings(nodes: Groups) -> dict[str, list[Groups]]:
    """Rounds of pairs. Between two nodes each rank meets the one in its place, which tries every NIC."""
    within = tournament(max(map(len, nodes)), ROUNDS[WITHIN])
    return {
        WITHIN: [[[n[a], n[b]] for n in nodes for a, b in pairs if max(a, b) < len(n)] for pairs in within],
        BETWEEN: [
            [list(pair) for a, b in pairs for pair in zip(nodes[a], nodes[b], strict=False)]
            for pairs in tournament(len(nodes), ROUNDS[BETWEEN])
        ],
    }


def across_nodes(nodes: Groups) -> Groups:
    """The ranks that have the same place in their nodes. Their all-to-all joins every two nodes."""
    return [[node[place] for node in nodes if place < len(node)] for place in range(max(map(len, nodes)))]


def slow_ranks(kind: str, seconds: Sequence[float | None], gpu: bool) -> tuple[float, list[int]]:
    """The usual time, and the ranks that take much longer."""
    times = sorted(time for time in seconds if time is not None)
    usual = times[(len(times) - 1) // 2] if times else 0.0
    limit = SLOW[kind] * usual if gpu else SLOW_ON_A_CPU * usual + CPU_NOISE_SECONDS
    return usual, [rank for rank, time in enumerate(seconds) if time is not None and time > limit]


def measure(groups: dict[str, Groups], nodes: Groups, backend: str, gpu: bool, tell: Any) -> Measured:
    """This rank's part. `groups` are those of the job's layout, by kind."""
    tell("connecting")
    if gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group(backend)
    rank = _Rank(gpu, tell)
    for _ in range(ATTEMPTS):
        rank.time_host()
        rank.time_products()
        for kind, rounds in pairings(nodes).items():
            for pairs in rounds:
                rank.try_groups(kind, pairs)
        tell("gathering the times of all ranks")
        times: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(times, rank.found.seconds)
        if not any(slow_ranks(kind, [t.get(kind) for t in times], gpu)[1] for kind in TIMED):
            break
    everyone = {"cross-node": across_nodes(nodes), "whole": [list(range(dist.get_world_size()))]}
    tried = []
    for kind, members in (groups | everyone).items():
        if members not in tried and (max(map(len, members)) > 1 or kind == "whole"):
            rank.try_groups(kind, members)
            tried.append(members)
    dist.barrier()
    return rank.found


class _Rank:
    def __init__(self, gpu: bool, tell: Callable[[str], None]) -> None:
        self.gpu, self.tell, self.found = gpu, tell, Measured()
        self.device = torch.device("cuda" if gpu else "cpu")

    def time_host(self) -> None:
        """A process that is starved of CPU time launches its kernels late. Short timings would miss that."""
        self.tell("timing the CPU")
        began, loops = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _HOST_SECONDS:
            loops += 1
        self.found.note(HOST, seconds / max(loops, 1) * 1e7, 1e7)

    def time_products(self) -> None:
        self.tell("multiplying matrices")
        side, products, dtype = (8192, 20, torch.float16) if self.gpu else (256, 1, torch.float32)
        matrix = torch.randn(side, side, dtype=dtype, device=self.device)

        def multiply() -> None:
            for _ in range(products):
                torch.mm(matrix, matrix)

        self._time(PRODUCTS, multiply, 2 * side**3 * products)

    def try_groups(self, kind: str, groups: Groups) -> None:
        """All ranks call this. Each tries the group that it is in; a pair is also timed."""
        members = next((sorted(group) for group in groups if dist.get_rank() in group), None)
        partners = [rank for rank in members or () if rank != dist.get_rank()]
        is_pair = kind in ROUNDS and members
        self.tell(f"exchanging with rank {partners[0]}" if is_pair else f"trying the {kind} groups")
        group, _ = dist.new_subgroups_by_enumeration(groups)
        if members is None:
            return
        self._verify(group, members, kind == EXPERT or len(members) <= LARGEST_ALL_TO_ALL)
        if is_pair:
            sent = torch.zeros(1 << 26 if self.gpu else 1 << 18, device=self.device)
            received = torch.empty_like(sent)

            def exchange() -> None:
                dist.all_reduce(sent, group=group)
                dist.all_to_all_single(received, sent, group=group)

            self._time(kind, exchange, 1.5 * sent.nbytes)  # what each of the two ranks sends
        dist.barrier(group)
        dist.destroy_process_group(group)

    def _verify(self, group: Any, members: list[int], all_to_all: bool) -> None:
        """Each element depends on its place, its sender and its receiver, so that a misplaced one shows."""
        me, ranks = dist.get_rank(), torch.tensor(members, device=self.device)[:, None]
        places = torch.arange((1 << 22 if self.gpu else 1 << 14) // len(members), device=self.device)
        summed = places * (me + 1) + me
        dist.all_reduce(summed, group=group)
        if not torch.equal(summed, places * (sum(members) + len(members)) + sum(members)):
            self.found.wrong.append(("all-reduce", tuple(members)))
        if all_to_all:
            sent = (places << 40) + (me << 20) + ranks
            received = torch.full_like(sent, -1)
            dist.all_to_all_single(received, sent, group=group)
            garbled = (received != (places << 40) + (ranks << 20) + me).any(1).tolist()
            senders = [sender for sender, is_garbled in zip(members, garbled, strict=True) if is_garbled]
            self.found.wrong += [("all-to-all", tuple(sorted({sender, me}))) for sender in senders]

    def _time(self, kind: str, work: Callable[[], None], amount: float) -> None:
        for _ in range(_REPEATS):
            began = time.perf_counter()
            work()
            if self.gpu:
                torch.cuda.synchronize()
            self.found.note(kind, time.perf_counter() - began, amount)


def judge(measured: Sequence[Measured], kinds: Sequence[str], nodes: Groups, hosts: Sequence[str]) -> Line:
    faults = []
    for operation in ("all-reduce", "all-to-all"):
        if failed := {ranks for rank in measured for name, ranks in rank.wrong if name == operation}:
            times = Counter(rank for ranks in failed for rank in ranks)
            suspects = [rank for rank in times if times[rank] == max(times.values())]
            faults.append(
                f"an {operation} gave wrong numbers in {len(failed)} set(s) of ranks; "
                f"most often with {name_ranks(suspects, hosts)}"
            )
    reach = ["within each node"] * (len(nodes) < len(hosts)) + ["between all nodes"] * (len(nodes) > 1)
    reach += [f"in the {', '.join(kinds)} groups"] * bool(kinds)
    return verdict(
        "links", faults, f"all-reduce and all-to-all are exact {'; '.join(reach) or 'on one rank'}"
    )
