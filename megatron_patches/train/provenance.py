"""Keep in the run folder what an export needs, since the data and an imported model may be gone by then."""

import shutil
from pathlib import Path
from typing import Any

from megatron_patches.checkpoint import imported
from megatron_patches.data import recorded
from megatron_patches.train import start
from megatron_patches.train.job import Job


def record(job: Job, info: dict[str, Any]) -> None:
    """Copy the tokenizer, and complete `info`, the run's run.json. An imported model's tokenizer stays."""
    tokenizer, file = job.data.tokenizer, job.data.tokenizer_file
    first = start.first_checkpoint(job.config, job.flags)
    if first and (base := imported.base_of(source := first.parent.parent)):
        info[imported.BASE] = base | {"tokenizer": None}
        if own := recorded.record_in(source):
            tokenizer, file = own | {"eod_id": (tokenizer or own)["eod_id"]}, source / own["file"]
    elif info.get(imported.BASE) and info.get("tokenizer"):
        return
    if file:
        shutil.copyfile(file, Path(job.config.run.dir, file.name))
        info["tokenizer"] = tokenizer
