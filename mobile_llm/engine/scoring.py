"""The logits of every position of a text, for perplexity and for tests."""

import threading
import time
from collections.abc import Generator, Iterator

from mobile_llm.engine.generator import next_cut
from mobile_llm.engine.machine import Machine
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.graph import Floats


class Scoring(Iterator[Floats]):
    """Yields [rows, vocabulary], a few rows at a time, from an empty context."""

    def __init__(self, machine: Machine, tokens: list[int]) -> None:
        self._machine, self._tokens = machine, tokens
        self._cancelled = threading.Event()
        self._blocks = self._surviving()
        self._done = 0

    def __next__(self) -> Floats:
        machine = self._machine
        if self._done == len(self._tokens):
            raise StopIteration
        with machine.lock if self._done else machine.taken_by(self):
            block = None if self._cancelled.is_set() else next(self._blocks, None)
        if block is None:
            raise MobileLLMError("The scoring was cut short, or the model was put to another use. Score again.")
        self._done += len(block)
        return block

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self) -> None:
        self.cancel()
        with self._machine.lock:
            self._blocks.close()

    def _surviving(self) -> Generator[Floats, None, None]:
        """After a device's failure, the next path starts over and leaves out the rows that have been given."""
        state = self._machine.state
        self._machine.governor.begin(self._cancelled)
        while True:
            try:
                state.seek(0)
                rows = 0
                for block in self._score():
                    rows += len(block)
                    if rows > self._done:
                        yield block[self._done - rows :]
                return
            except DeviceError as error:
                state.fail(error)

    def _score(self) -> Iterator[Floats]:
        state, start = self._machine.state, 0
        while start < len(self._tokens) and not self._cancelled.is_set():
            stop = next_cut(start, len(self._tokens), state.backend.chunk)
            seconds, began = 0.0, time.perf_counter()
            for block in state.score(self._tokens[start:stop]):
                seconds += time.perf_counter() - began
                yield block
                began = time.perf_counter()
            self._machine.governor.pace(0, seconds, self._cancelled)
            start = stop
