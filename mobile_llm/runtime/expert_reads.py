"""Reads rows of weights from storage and repacks them, several at a time."""

import contextlib
import mmap
import queue
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mobile_llm.compiler import packing
from mobile_llm.compiler.packer import Bytes, Packer
from mobile_llm.weights.gguf_file import READ_THREADS, SECTOR, FileReader
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.tensor import Tensor

READ_BYTES = 1 << 20  # the most in one read, if a tile of rows is smaller
HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Read:
    tensor: Tensor
    rows: range
    packer: Packer
    destination: Bytes

    def run(self, scratch: Bytes) -> None:
        reader, size = self.tensor.reader, self.tensor.row_bytes
        count, as_stored = len(self.rows) * size, layout_of(self.tensor.type).type == self.tensor.type
        if as_stored and isinstance(reader, FileReader) and count + 2 * SECTOR <= len(scratch):
            raw = reader.file.read_uncached(reader.offset + self.rows.start * size, count, scratch).reshape(-1, size)
        else:
            raw = packing.rows_to_pack(self.tensor, self.rows.start, self.rows.stop)
        self.packer(raw, self.destination)


class Readers:
    def __init__(self) -> None:
        self._reads: queue.SimpleQueue[tuple[Read, Pending] | None] = queue.SimpleQueue()
        self._pending = Pending()
        for _ in range(READ_THREADS):
            threading.Thread(target=_work, args=[self._reads], name="mobile-llm-reads", daemon=True).start()

    def start(self, reads: Iterable[Read]) -> None:
        """After the earlier ones have been waited for."""
        self._pending = pending = Pending()
        for read in reads:
            pending.reads.append(read)
            self._reads.put((read, pending))

    def wait(self) -> None:
        """Raises the error of any read that failed, once the others have ended too."""
        self._pending.finish()

    def abandon(self) -> None:
        """Returns once nothing more will be written by the reads under way."""
        self._pending.cancelled = True
        with self._pending.changed:
            self._pending.changed.wait_for(lambda: not self._pending.running)

    def close(self) -> None:
        self._pending.cancelled = True
        for _ in range(READ_THREADS):
            self._reads.put(None)

    __del__ = close


class Pending:
    """Reads that are waited for together."""

    def __init__(self) -> None:
        self.reads: list[Read] = []
        self.changed = threading.Condition()
        self.running = self.ended = 0
        self.cancelled = False
        self.error: BaseException | None = None

    def run(self, read: Read, scratch: Bytes) -> None:
        with self.changed:
            self.running += 1
        try:
            if not self.cancelled:
                read.run(scratch)
        except BaseException as error:
            self.error, self.cancelled = error, True
        with self.changed:
            self.running, self.ended = self.running - 1, self.ended + 1
            if not self.running:
                self.changed.notify()

    def finish(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.ended == len(self.reads))
        if self.error:
            raise self.error


def read_buffer() -> Bytes:
    """One huge page if the system has them: a direct read then has one piece of memory to pin, and not hundreds."""
    pages = mmap.mmap(-1, 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:HUGE_PAGE]


def _work(reads: queue.SimpleQueue[tuple[Read, Pending] | None]) -> None:
    scratch = read_buffer()
    while job := reads.get():
        job[1].run(job[0], scratch)
        del job
