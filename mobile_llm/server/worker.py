"""The one thread that uses the model, and the queue before it.

It never waits for a client: what it writes piles up in the job, which a reply's length bounds.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable

from mobile_llm.engine.reply import Piece, Reply
from mobile_llm.server.failures import Failure

MAX_WAITING = 8
RETRY_SECONDS = 5


def shutting_down() -> Failure:
    return Failure(503, "The server is shutting down. Start it again.", "shutting_down", retry_after=RETRY_SECONDS)


class Job:
    """Made and awaited on the event loop, and run on the worker's thread."""

    def __init__(self, work: Callable[["Job"], str]) -> None:
        self.work = work  # returns the finish reason
        self.replies: list[Reply] = []
        self.pieces: deque[Piece] = deque()
        self.finish_reason = ""
        self.failure: Failure | None = None
        self.done = self.cancelled = False
        self.loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.watched = False  # waking the loop for every token would slow the model, so it is done only on request

    def run(self) -> None:
        try:
            self.finish_reason = self.work(self)
        except Exception as error:
            self.failure = Failure.of(error).with_traceback(None)
        self.end()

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
        self.done = self.watched = True
        self.wake()

    def wake(self) -> None:
        if self.watched and not self.loop.is_closed():
            self.watched = False
            self.loop.call_soon_threadsafe(self.changed.set)

    def cancel(self) -> None:
        self.cancelled = True
        for reply in self.replies:
            reply.cancel()

    async def wait(self, until: Callable[[], object] | None = None) -> None:
        """For the job's end, or for an earlier condition."""
        while True:
            self.changed.clear()
            self.watched = until is not None
            if self.done or (until and until()):
                return
            await self.changed.wait()

    def take(self) -> list[Piece]:
        return [self.pieces.popleft() for _ in range(len(self.pieces))]


class Worker:
    def __init__(self) -> None:
        self.waiting: deque[Job] = deque()
        self.running: Job | None = None
        self.last_speed: float | None = None
        self.closed = False
        self.condition = threading.Condition()
        self.thread = threading.Thread(target=self.serve, name="model", daemon=True)
        self.thread.start()

    @property
    def speed(self) -> float | None:
        """Tokens a second, of the reply under way or else the last one."""
        job = self.running
        if job and job.replies and (reply := job.replies[-1]).generated_tokens > 1 and reply.decode_seconds:
            return (reply.generated_tokens - 1) / reply.decode_seconds
        return self.last_speed

    def submit(self, job: Job) -> None:
        with self.condition:
            if self.closed:
                raise shutting_down()
            if len(self.waiting) + bool(self.running) > MAX_WAITING:
                message = f"{MAX_WAITING} requests are already waiting. Try again shortly."
                raise Failure(429, message, "queue_full", retry_after=RETRY_SECONDS)
            self.waiting.append(job)
            self.condition.notify()

    def withdraw(self, job: Job) -> None:
        with self.condition:
            if job in self.waiting:
                self.waiting.remove(job)
        job.cancel()

    def stop(self) -> None:
        """Fail every job. The thread ends soon after."""
        with self.condition:
            self.closed = True
            while self.waiting:
                job = self.waiting.popleft()
                job.cancel()
                job.end()
            if self.running:
                self.running.cancel()
            self.condition.notify()

    def serve(self) -> None:
        while True:
            with self.condition:
                self.last_speed, self.running = self.speed, None
                self.condition.wait_for(lambda: self.waiting or self.closed)
                if self.closed:
                    return
                self.running = self.waiting.popleft()
            self.running.run()
