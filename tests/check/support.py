"""Run `idbal check` on gloo ranks, with a fault planted in each rank's process before it starts."""

import os
import re
import sys

from tests.support.ranks import Ranks
from tests.support.training import DEVICE
from tests.training.nano import NANO


def start(run, *arguments, config=NANO, plant=None, nodes=None, **options):
    """`plant(rank)` patches a rank, whose stages inherit that. `nodes` is each rank's node."""
    arguments = [config, f"run.dir={run}", f"device={DEVICE}", *arguments]
    return Ranks(_check, arguments, plant, nodes, **options)


def check(run, *arguments, **options):
    return Table(start(run, *arguments, **options).wait(timeout=900, kill_others=False))


class Table:
    def __init__(self, outcome):
        self.output, self.codes = outcome.output, outcome.codes
        rows = re.findall(r"^(\S.{9}) (ok|FAILED|n/a|not run) *(.*(?:\n {20}.*)*)", self.output, re.MULTILINE)
        self.status = {name.strip(): status for name, status, _ in rows}
        self.detail = {name.strip(): detail for name, _, detail in rows}

    def having(self, status):
        return {name for name in self.status if self.status[name] == status}

    def passes(self):
        assert not any(self.codes) and not self.having("FAILED") | self.having("not run"), self.output
        return self

    def fails(self, *names):
        assert set(self.codes) == {1} and self.having("FAILED") == set(names), self.output
        return self

    def says(self, name, *texts):
        for text in texts:
            assert text in self.detail[name], self.output
        return self


def _check(arguments, plant, nodes):
    from megatron_patches.cli import main

    rank = int(os.environ["RANK"])
    if nodes:
        os.environ["GROUP_RANK"] = str(nodes[rank])
    if plant:
        plant(rank)
    sys.argv = ["idbal", "check", *arguments]
    try:
        main()
    except SystemExit as stop:
        sys.stdout.flush()
        os._exit(stop.code)
