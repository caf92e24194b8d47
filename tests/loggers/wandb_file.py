"""Read what wandb wrote for an offline run."""

import json
import struct
from collections import defaultdict

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
FULL, LAST = 1, 4


def records(path):
    """The file is a LevelDB log: blocks of chunks, each with a checksum, a length and a type."""
    data, position, message = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if BLOCK - position % BLOCK < HEADER:
            position += -position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        message += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (FULL, LAST) and position <= len(data):
            yield Record.FromString(message)
            message = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class OfflineRun:
    def __init__(self, path):
        self.config, self.summary, self.alerts = {}, {}, []
        #: For each key, its (step, value) pairs.
        self.history = defaultdict(list)
        for record in records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    self.run = record.run
                    self.config |= _values(record.run.config.update)
                case "config":
                    self.config |= _values(record.config.update)
                case "summary":
                    self.summary |= _values(record.summary.update)
                case "alert":
                    self.alerts.append(record.alert)
                case "history":
                    for key, value in _values(record.history.item).items():
                        self.history[key].append((record.history.step.num, value))


def offline_runs(folder):
    """One for each job, oldest first."""
    return [OfflineRun(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]
