"""Make the parts that are missing: threads read and cut the sources, and processes encode the chunks."""

import multiprocessing
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import msgspec

from megatron_patches import __version__
from megatron_patches.data import worker
from megatron_patches.data.blocks import Block, Text
from megatron_patches.data.corpus import can_read_in_parallel
from megatron_patches.data.encoder import Encoder
from megatron_patches.data.parts import PartStore, Summary, key_of
from megatron_patches.data.readers import Reader
from megatron_patches.data.shares import Share
from megatron_patches.data.sources import Source, local_stamp
from megatron_patches.errors import UserError

MAX_READERS = 16

#: The keys of a share's parts, and the chunks of it that workers may still be encoding.
Started = tuple[list[str], deque[Future[Summary]]]


class Tokenising:
    """One pass over some shares. Only two chunks a worker are in flight, so memory does not grow."""

    def __init__(
        self,
        store: PartStore,
        reader: Reader,
        encoder: Encoder,
        workers: int,
        progress: Callable[[int, int], None],
        on_part: Callable[[Summary], None],
    ) -> None:
        self.store, self.reader, self.workers = store, reader, workers
        self._progress, self._on_part = progress, on_part
        tokenizer = encoder.tokenizer
        settings = (__version__, tokenizer.eod_id, bool(encoder.fast), reader.field, reader.given_format)
        self._settings = key_of(repr(settings).encode(), tokenizer.effective_bytes).encode()
        self._finished = store.finished_keys()
        #: How many parts an earlier job or another machine had made.
        self.reused = 0
        self._done = self._total = 0
        self._lock, self._slots = threading.Lock(), threading.Semaphore(2 * workers)
        self._stopping, self._has_failed = False, False
        fork = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(
            workers, fork, worker.start, (encoder, store, reader.skip_bad_records)
        )

    def run(self, shares: list[Share]) -> list[str]:
        """The keys of the shares' parts, in order. Of several errors, it raises the first share's."""
        sources = [source for share in shares for source in share.sources]
        self._total = sum(source.size for source in sources)
        self._advance(0)
        results: list[Future[Started]] = [Future() for _ in shares]
        waiting = deque(zip(shares, results, strict=True))
        count = min(self.workers, MAX_READERS) if can_read_in_parallel(sources) else 1
        # Daemons, because nothing can wake a thread that waits for a pipe.
        threads = [
            threading.Thread(target=self._read_shares, args=(waiting,), daemon=True) for _ in range(count)
        ]
        try:
            with warnings.catch_warnings(action="ignore"):  # workers use nothing that fsspec's threads lock
                self._pool.submit(int).result()  # forks them all, before the readers start
            for thread in threads:
                thread.start()
            keys = []
            for result in results:
                own, running = result.result()
                keys += own
                while running:
                    self._collect(running.popleft())
            return keys
        except BrokenProcessPool:
            raise UserError(
                "A worker was killed, probably for lack of memory. Try fewer --workers."
            ) from None
        finally:
            self._stopping = True
            self._pool.shutdown(cancel_futures=True)
            deadline = time.monotonic() + 2
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(max(0, deadline - time.monotonic()))

    def _read_shares(self, waiting: deque[tuple[Share, Future[Started]]]) -> None:
        while True:
            with self._lock:
                if not waiting or self._stopping or self._has_failed:
                    return
                share, result = waiting.popleft()
            try:
                result.set_result(self._read_share(share))
            except BaseException as error:
                self._has_failed = True
                result.set_exception(error)

    def _read_share(self, share: Share) -> Started:
        stamps = [(source.name, source.path, source.stamp) for source in share.sources]
        listing = key_of(self._settings, ascii(stamps).encode())
        is_stamped = all(source.stamp for source in share.sources)
        keys = self.store.read_listing(listing) if is_stamped else None
        if keys is not None and self._finished.issuperset(own := keys[share.first :: share.stride]):
            self._advance(sum(source.size for source in share.sources), reused=len(own))
            return keys, deque()
        keys = []
        running: deque[Future[Summary]] = deque()
        try:
            for index, blocks in enumerate(self._chunks(share.sources)):
                chunk = msgspec.msgpack.encode(blocks)
                keys.append(key := key_of(self._settings, str(index).encode(), chunk))
                while running and running[0].done():
                    self._collect(running.popleft())
                if self._stopping:
                    raise InterruptedError
                if index % share.stride != share.first:
                    continue
                if key in self._finished:
                    self._advance(0, reused=1)
                    continue
                running.append(self._submit(key, chunk))
        except UserError:
            wait(running, timeout=60)  # what has been read is worth keeping
            raise
        if is_stamped:
            self.store.write_listing(listing, keys)
        return keys, running

    def _submit(self, key: str, chunk: bytes) -> Future[Summary]:
        self._slots.acquire()
        try:
            future = self._pool.submit(worker.write_part, key, chunk)
        except BaseException:
            self._slots.release()
            raise
        future.add_done_callback(lambda _: self._slots.release())
        return future

    def _collect(self, future: Future[Summary]) -> None:
        summary = future.result()
        with self._lock:
            self._on_part(summary)

    def _chunks(self, sources: list[Source]) -> Iterator[list[Block]]:
        chunk: list[Block] = []
        size = 0
        for source in sources:
            position = [0]
            for block in self.reader.blocks(source, partial(self._reach, position)):
                chunk.append(block)
                size += len(block.data) + 64
                if size >= self.reader.block_bytes or (isinstance(block, Text) and not block.is_last):
                    yield chunk
                    chunk, size = [], 0
            self._reach(position, source.size)
            if source.stamp and source.fs is None and local_stamp(Path(source.path)) != source.stamp:
                raise UserError(f"{source.name} changed while the job ran. The same command reads it again.")
        if chunk:
            yield chunk

    def _reach(self, position: list[int], stored: int) -> None:
        if stored > position[0]:
            self._advance(stored - position[0])
            position[0] = stored

    def _advance(self, size: int, reused: int = 0) -> None:
        with self._lock:
            self._done += size
            self.reused += reused
            self._progress(self._done, max(self._done, self._total))
