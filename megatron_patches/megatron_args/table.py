"""Read table.yaml, which classifies every Megatron flag. It imports no Megatron, so the export can use it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

#: Flags that name a place where Megatron writes.
OUTPUT_FLAGS = (
    *("tensorboard_dir", "config_logger_dir", "memory_snapshot_path", "moe_routing_trace_path"),
    *("flight_recorder_dump_path", "logits_save_directory", "result_rejected_tracker_filename"),
    *("triton_autotune_record_path", "dump_param_to_param_group_map", "ckpt_pg_tensors_cache_path"),
)


@dataclass(frozen=True)
class Entry:
    """One flag's row; table.yaml explains the columns. The defaults fit a script's own argument."""

    name: str
    #: The values at which the flag counts as off, if those are not null and false.
    off: tuple[Any, ...] = ()
    role: str = "training"
    resume: str = "fixed"
    refuse: str | None = None
    refuse_in_families: str | None = None
    library: str | None = None
    needs: Sequence[str] = ()
    stock: str | None = None
    export: str | None = None
    optimizer: str | None = None
    derived: bool = False

    @property
    def is_unchecked(self) -> bool:
        """Whether `plan` leaves the flag out, as only a machine with the GPU libraries accepts it."""
        return bool(self.library)

    def is_on(self, value: Any) -> bool:
        return value not in self.off if self.off else value is not None and value is not False

    def is_idle(self, values: Mapping[str, Any]) -> bool:
        """Whether none of the conditions holds under which the flag has an effect."""
        for need in self.needs:
            name, listed = _split(need.replace("!=", "="))
            if Entry(name, listed).is_on(values.get(name)) == ("!=" in need or not listed):
                return False
        return bool(self.needs)


def read_yaml(name: str) -> Any:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load(Path(__file__).with_name(name).read_bytes(), loader)


@functools.cache
def entries() -> dict[str, Entry]:
    groups = [(group.pop("flags").split(), group) for group in read_yaml("table.yaml")]
    rows = (Entry(*_split(word), **columns) for words, columns in groups for word in words)
    return {row.name: row for row in rows}


def entry(name: str) -> Entry:
    return entries().get(name) or Entry(name)


def names(**columns: str) -> list[str]:
    """The flags that have these values in the table, as in `names(stock="loss")`."""
    return [name for name, row in entries().items() if columns.items() <= vars(row).items()]


def switched_on(values: Mapping[str, Any], **columns: str) -> list[str]:
    """Those of `names(**columns)` that `values` holds and turns on."""
    return [name for name in names(**columns) if name in values and entry(name).is_on(values[name])]


def _split(word: str) -> tuple[str, tuple[Any, ...]]:
    name, _, listed = word.partition("=")
    return name, tuple(map(yaml.safe_load, listed.split("|"))) if listed else ()
