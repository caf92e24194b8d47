"""Stream one column of a Parquet or Arrow file."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import pyarrow as pa

from megatron_patches.data.blocks import Rows, find_field, no_field
from megatron_patches.data.compression import Stream
from megatron_patches.data.sources import Source, temporary_copy
from megatron_patches.errors import UserError

#: A dictionary page hides how long its rows are, so a batch is bounded by its rows too.
MAX_BATCH_ROWS = 256

#: A batch's column, and the share of the file that has been read, if only the reader knows it.
Batches = Iterator[tuple[Any, float | None]]


def table_blocks(
    source: Source, stream: Stream, kind: str, field: str, block_bytes: int, reached: Callable[[int], None]
) -> Iterator[Rows]:
    with ExitStack() as stack:
        if kind == "arrow" and not stream.head.startswith(b"ARROW1"):
            batches = _arrow_stream(stream, source.name, field)
        else:  # these end with their table of contents
            file = None if stream.compression else stack.enter_context(source.open_seekable(block_bytes))
            file = file or stack.enter_context(temporary_copy(stream))
            read = _parquet if kind == "parquet" else _arrow_file
            batches = read(file, source.name, field, block_bytes)
        first, size = 1, 0
        values: list[Any] = []
        lengths: list[Any] = []

        def block() -> Rows:
            offsets = np.concatenate([[0], *lengths]).cumsum()
            numbers = np.arange(first, first + len(offsets) - 1)
            return Rows(source.name, "row", numbers.tobytes(), offsets.tobytes(), b"".join(values))

        try:
            for column, share in batches:
                data, offsets = _buffers(column)
                while len(offsets) > 1:
                    rows = max(1, int(offsets.searchsorted(np.int64(offsets[0]) + block_bytes - size)))
                    taken, offsets = offsets[: rows + 1], offsets[rows:]
                    values.append(data[taken[0] : taken[-1]])
                    lengths.append(np.diff(taken))
                    size += len(values[-1]) + 8 * len(taken)
                    if size >= block_bytes:
                        reached(stream.stored.count if share is None else int(share * source.size))
                        yield block()
                        first, size, values, lengths = first + sum(map(len, lengths)), 0, [], []
        except (pa.ArrowException, OSError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{source.name} cannot be read as {kind.title()}: {reason}") from None
        if values:
            yield block()


def _column_index(schema: Any, name: str, field: str) -> int:
    if (index := find_field(schema.names, field)) is None:
        raise UserError(f"{name} {no_field(schema.names, field, 'column')}.")
    kind = schema.field(index).type
    plain = kind.value_type if pa.types.is_dictionary(kind) else kind
    if str(plain).removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
        raise UserError(f"{name}: the column '{schema.names[index]}' holds {kind}, not text. See --field.")
    return index


def _parquet(file: IO[bytes], name: str, field: str, block_bytes: int) -> Batches:
    from pyarrow.parquet import ParquetFile

    # Without a buffer size, or with pre-buffering, pyarrow reads a row group's whole column at once.
    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    schema, done = table.schema_arrow, 0
    column = schema.names[_column_index(schema, name, field)]
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(MAX_BATCH_ROWS, 1 + block_bytes * group.num_rows // max(group.total_byte_size, 1))
        for batch in table.iter_batches(rows, [index], [column], use_threads=False):
            done += len(batch)
            yield batch.column(column), done / table.metadata.num_rows


def _arrow_file(file: IO[bytes], name: str, field: str, block_bytes: int) -> Batches:
    table = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
    column = _column_index(table.schema, name, field)
    for index in range(table.num_record_batches):
        yield table.get_batch(index).column(column), (index + 1) / table.num_record_batches


def _arrow_stream(stream: Stream, name: str, field: str) -> Batches:
    while True:  # files joined with `cat` are several streams
        table = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
        column = _column_index(table.schema, name, field)
        yield from ((batch.column(column), None) for batch in table)
        if not stream.peek(1):
            return


def _buffers(column: Any) -> tuple[memoryview, Any]:
    """The values' bytes, and each one's offset in them. A null is empty."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary.cast(pa.large_binary()).take(column.indices)
    if column.null_count or column.type not in (pa.string(), pa.large_string()):
        column = column.cast(pa.large_binary()).fill_null(b"")
    if not len(column):
        return memoryview(b""), np.zeros(1, np.int64)
    _, offsets, data = column.buffers()
    width = np.int32 if column.type == pa.string() else np.int64
    own = np.frombuffer(offsets, width, column.offset + len(column) + 1)[column.offset :]
    return memoryview(data or b""), own.astype(np.int64)
