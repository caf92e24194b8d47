"""The run folder's format, and `load_run`.

`run.json` holds the format version, the run's settings and the record layout of each table. A table
is a file of fixed-size records in rising step order, so a step costs the same however long the run
is, and a record that a crash cut short is recognised by its size.
"""

import bisect
import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_patches.errors import UserError
from megatron_patches.formats import RUN, write_atomically

#: Holds the last step once training has reached it. Launchers requeue a job only while it is missing.
FINISHED_FILE = "finished"
#: A table's layout: [name, type, shape] for each field.
Fields = list[list[Any]]


class Table:
    def __init__(self, folder: Path, name: str, fields: Fields) -> None:
        self.path = folder / f"{name}.bin"
        self._spare = self.path.with_suffix(".last")
        self.dtype = np.dtype([(field, kind, tuple(shape)) for field, kind, shape in fields], align=True)

    def read(self) -> NDArray[np.void]:
        """The whole records, mapped and not copied. Later writes do not change them."""
        count = self.path.stat().st_size // self.dtype.itemsize if self.path.exists() else 0
        if count == 0:
            return np.zeros(0, self.dtype)
        records = np.asarray(np.memmap(self.path, self.dtype, mode="r", shape=count))
        while count and records[count - 1]["step"] == 0:  # a power cut can leave zeros at the end
            count -= 1
        return records[:count]

    def append(self, values: dict[str, Any]) -> NDArray[np.void]:
        """Write one record, and return it as a table of one. A float that is not given is NaN."""
        record = np.zeros(1, self.dtype)
        for name in self.dtype.names or ():
            record[name] = values.get(name, np.nan) if self.dtype[name].base.kind == "f" else values[name]
        try:
            with self.path.open("ab") as file:
                file.write(record.tobytes())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        return record

    def sync(self) -> None:
        """Flush to disk, and keep a spare copy of the last record, whose step is never trained again."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
        write_atomically(self._spare, self.read()[-1:].tobytes())

    def rewind(self, step: int) -> None:
        """End the table at `step`. The file is replaced, so that its readers are undisturbed."""
        kept = bisect.bisect_right(self.read()["step"], step) if step else 0
        size = kept * self.dtype.itemsize
        # After `cp -al`, appending would also write into the other folder's table.
        if self.path.exists() and (self.path.stat().st_size > size or self.path.stat().st_nlink > 1):
            draft = Path(shutil.copyfile(self.path, self.path.with_suffix(".partial")))
            with draft.open("r+b") as file:
                file.truncate(size)
                os.fsync(file.fileno())
            draft.replace(self.path)
        if not step:
            self._spare.unlink(missing_ok=True)
        for record in np.frombuffer(self._spare.read_bytes(), self.dtype) if self._spare.exists() else ():
            if self.read()["step"][-1:].sum() < record["step"] <= step:
                self.append({name: record[name] for name in self.dtype.names or ()})


class Run:
    """A run as NumPy arrays, for S steps, R routers (backbone, then MTP) and E experts.

    Every signal in docs/metrics.md is an attribute: `lm_loss` and `step_seconds` are [S];
    `maxvio` and `minvio` are [S, R]. Steps count from 1.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info = RUN.read(folder)
        if "tables" not in self.info:
            raise UserError(f"{folder} has not started training yet.")
        tables = {name: Table(folder, name, fields).read() for name, fields in self.info["tables"].items()}
        self.records, self.loads, self.validation = tables["steps"], tables["loads"], tables["validation"]
        self.is_mtp = np.array(self.info["is_mtp"], dtype=bool)
        #: [R]: each router's layer number, from 1; MTP modules count from 1 again.
        self.layers = np.array(self.info["layers"])

    def __getattr__(self, name: str) -> Any:
        if name not in (vars(self)["records"].dtype.names if "records" in vars(self) else ()):
            raise AttributeError(f"A run has no signal '{name}'.")
        return vars(self).setdefault(name, self.records[name].copy())

    @property
    def steps(self) -> NDArray[np.int64]:
        return self.records["step"].copy()

    @property
    def kept_steps(self) -> NDArray[np.int64]:
        """The steps of `counts` and `bias`: the multiples of `run.loads_every`."""
        return self.loads["step"].copy()

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """[kept steps, R, E]: a step's assignments."""
        return self.loads["counts"].astype(np.int64)

    @cached_property
    def bias(self) -> NDArray[np.float32]:
        """[kept steps, R, E]: the bias after a step's update."""
        return self.loads["bias"].copy()

    @property
    def router_names(self) -> list[str]:
        return router_names(self.info)


def router_names(info: dict[str, Any]) -> list[str]:
    kinds = zip(info["is_mtp"], info["layers"], strict=True)
    return [f"{'MTP' if is_mtp else 'layer'} {layer}" for is_mtp, layer in kinds]


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Read a run folder, finished or still being written."""
    return Run(Path(folder).expanduser())
