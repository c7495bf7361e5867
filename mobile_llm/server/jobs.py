"""The replies under way. Each is read on a thread of its own, and the engine's scheduler decodes them together.

A job never waits for its client: what it writes piles up, which a reply's length bounds.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence

from mobile_llm.engine.batching import MOST_SEQUENCES
from mobile_llm.engine.reply import Piece, Reply
from mobile_llm.server.failures import Failure

MAX_WAITING = 8
RETRY_SECONDS = 5


def shutting_down() -> Failure:
    return Failure(503, "The server is shutting down. Start it again.", "shutting_down", retry_after=RETRY_SECONDS)


class Job:
    """One choice of a request. It is made and awaited on the event loop."""

    def __init__(self, work: Callable[["Job"], str]) -> None:
        self.work = work  # returns the finish reason
        self.replies: list[Reply] = []
        self.pieces: deque[Piece] = deque()
        self.finish_reason = ""
        self.failure: Failure | None = None
        self.done = self.cancelled = False
        self.loop = asyncio.get_running_loop()
        # Waking the loop for every token would slow the model, so only the end wakes it unless the job is `watched`.
        self.changed = asyncio.Event()
        self.watched = False
        self.thread: threading.Thread | None = None

    def run(self) -> None:
        try:
            self.finish_reason = self.work(self)
        except Exception as error:
            self.failure = Failure.of(error).with_traceback(None)

    def begin(self, reply: Reply) -> Reply:
        self.replies.append(reply)
        if self.cancelled:
            reply.cancel()
        self.wake()
        return reply

    def emit(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.wake()

    def end(self) -> None:
        if self.cancelled:
            self.failure = shutting_down()  # the only cause that a client can live to see
        self.done = True
        self.wake(always=True)

    def wake(self, always: bool = False) -> None:
        if (always or self.watched) and not self.loop.is_closed():
            self.watched = False
            self.loop.call_soon_threadsafe(self.changed.set)

    def cancel(self) -> None:
        self.cancelled = True
        for reply in self.replies:
            reply.cancel()

    def take(self) -> list[Piece]:
        return [self.pieces.popleft() for _ in range(len(self.pieces))]


async def wait(jobs: Sequence[Job], until: Callable[[], object] | None = None) -> bool:
    """For an earlier condition, or else until all the jobs have ended or one has failed. Whether they have."""
    changed = asyncio.Event()
    while True:
        changed.clear()
        for job in jobs:
            job.changed, job.watched = changed, until is not None
        if all(job.done for job in jobs) or any(job.done and job.failure for job in jobs):
            return True
        if until and until():
            return False
        await changed.wait()


class Jobs:
    def __init__(self) -> None:
        self.running: list[Job] = []  # replaced and never changed, so that it can be read without the lock
        self.last_speed: float | None = None
        self.closed = False
        self.lock = threading.Lock()

    @property
    def waiting(self) -> int:
        return max(0, len(self.running) - MOST_SEQUENCES)

    @property
    def speed(self) -> float | None:
        """Tokens a second, of all the replies under way together, or else of the last one."""
        replies = [job.replies[-1] for job in self.running if job.replies]
        speeds = [(each.generated_tokens - 1) / each.decode_seconds for each in replies if each.decode_seconds]
        return sum(speeds) or self.last_speed

    def submit(self, *jobs: Job) -> None:
        """All of them, or none."""
        with self.lock:
            if self.closed:
                raise shutting_down()
            if self.waiting >= MAX_WAITING:
                message = f"{MAX_WAITING} replies are already waiting. Try again shortly."
                raise Failure(429, message, "queue_full", retry_after=RETRY_SECONDS)
            for job in jobs:
                job.thread = threading.Thread(target=self.run, args=(job,), name="reply", daemon=True)
                job.thread.start()
                self.running = [*self.running, job]

    def run(self, job: Job) -> None:
        job.run()
        with self.lock:
            self.last_speed = self.speed
            self.running = [each for each in self.running if each is not job]
        job.end()

    def stop(self) -> None:
        """Fail every job, and take no more."""
        with self.lock:
            self.closed = True
        for job in self.running:
            job.cancel()

    def join(self) -> None:
        for job in self.running:
            assert job.thread
            job.thread.join()
