"""The folders that we store, each described by a JSON file with its format's version."""

import json
import os
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from megatron_patches.errors import UserError


@dataclass(frozen=True)
class Format:
    kind: str
    file: str
    version: int
    #: Keys that the file must have; a dot leads into a mapping.
    required: tuple[str, ...] = ()

    def read(self, folder: Path) -> dict[str, Any]:
        try:
            content: dict[str, Any] = json.loads((folder / self.file).read_bytes())
            version = content["format"]
            for key in self.required if version == self.version else ():
                reduce(getitem, key.split("."), content)
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{folder} is not a {self.kind}: it has no {self.file}.") from None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{folder / self.file} is damaged or is not ours.") from None
        if version != self.version:
            raise UserError(
                f"{folder} has format {version}; this release reads format {self.version}. Upgrade it."
            )
        return content

    def write(self, folder: Path, content: dict[str, Any]) -> dict[str, Any]:
        """Write the file with its version, and return what `read` will."""
        content = {"format": self.version} | content
        write_atomically(folder / self.file, json.dumps(content, indent=1).encode())
        return content


RUN = Format("run folder", "run.json", 1)
#: In a run folder: the resolved config of its last job.
CONFIG_FILE = "config.yaml"
IMPORTED = Format(
    "folder from `idbal import`", "import.json", 1, ("id", "architecture", "config", "dtype", "tokenizer")
)
STUDY = Format("study", "study.json", 1, ("settings",))
#: In a run folder of the study.
LIMIT = Format("run that has measured its limit", "limit.json", 1, ("steps",))
PREPARED = Format(
    "prepared data set",
    "manifest.json",
    1,
    ("sha256", "tokens", *(f"tokenizer.{key}" for key in ("file", "vocab_size", "eod_id", "sha256"))),
)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, so that a reader or a crash finds either its old or its new content."""
    draft = path.with_name(path.name + ".partial")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
