"""Run folders with chosen numbers, for tests of what reads them."""

import json

import numpy as np

from megatron_patches.metrics.signals import table_fields
from megatron_patches.runs.store import Table

EXPERTS = 8


def write_run(folder, maxvio, balancer="id", seed=1, first=1, mtp=1, settings=(), finished=True, **signals):
    """`maxvio` is [steps, routers]. Signals that are not given are missing, as NaN."""
    maxvio = np.array(maxvio, float)
    steps, routers = maxvio.shape
    folder.mkdir(parents=True)
    fields = table_fields(routers, EXPERTS)
    table = Table(folder, "steps", fields["steps"])
    records = np.zeros(steps, table.dtype)
    signals = {"maxvio": maxvio, "minvio": 0.5, "lm_loss": 2, "maxvio_floor": 0.25} | signals
    for name in records.dtype.names:
        records[name] = signals.get(name, np.nan if records.dtype[name].base.kind == "f" else 0)
    records["step"] = np.arange(first, first + steps)
    records.tofile(table.path)
    counts = [[12, 4, 4, 4, 4, 2, 2, 0]] * routers
    Table(folder, "loads", fields["loads"]).append({"step": first, "counts": counts, "bias": 0})
    info = {
        "format": 1,
        "tables": fields,
        "experts": EXPERTS,
        "topk": 1,
        "is_mtp": [False] * (routers - mtp) + [True] * mtp,
        "layers": [*range(1, routers - mtp + 1), *range(1, mtp + 1)],
        "settings": {"balancer": balancer, "megatron.seed": seed, **dict(settings)},
        "layout": {},
    }
    (folder / "run.json").write_text(json.dumps(info))
    if finished:
        (folder / "finished").write_text(f"{first + steps - 1}\n")
    return folder
