"""Continuous batching: the replies of a model are decoded together, and their prompts read between the steps.

It has no thread of its own. Whoever waits for a piece steps all the replies, unless another thread is doing so. A step
samples from the batch under way, starts the next one, and only then turns the tokens into text.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mobile_llm.device import activity
from mobile_llm.device.clock import running_time
from mobile_llm.engine.batching import MOST_SEQUENCES, Batcher
from mobile_llm.engine.generation import Generation
from mobile_llm.engine.picture_tokens import PromptPictures
from mobile_llm.engine.prompt_cache import Entry
from mobile_llm.engine.session import Session
from mobile_llm.engine.speculation.speculator import Part, Speculator
from mobile_llm.engine.vision import Vision
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.executable import Outputs

LOOKING = "Looking at the picture"
READING = "Reading the prompt"
MOST_ADMITTED = 2 * MOST_SEQUENCES  # started replies at a time, so that a step costs no more with thousands waiting
LOOK_SECONDS = 0.1  # after which a reader looks for itself, in case Ctrl-C has cost it its wake-up


class Running(NamedTuple):
    outputs: Outputs
    parts: list[Part]
    prefill: bool
    began: float  # its submission
    submitted: float


class Scheduler:
    def __init__(self, session: Session, vision: Vision, speculator: Speculator) -> None:
        self.session, self.vision, self.speculator, self.closed = session, vision, speculator, False
        self.generations: list[Generation] = []  # the oldest first; any thread may append
        self._queued: deque[Generation] = deque()  # started replies that no step need look at yet
        self.batcher = Batcher(session, speculator, self.generations)
        self.latest: Callable[[], list[int]] = list  # the tokens held of the reply that started last
        self.interrupt = threading.Event()  # ends a rest or a pause of the governor
        self._lock = threading.RLock()  # held by whoever uses the session
        self._holder: int | None = None  # the thread that has the lock, and may have called the user back
        self._claims: list[object] = []  # of threads that wait for the lock, and go before the readers
        self._running: Running | None = None
        self._begun = False  # the governor has been asked since the last idle time or broken pause
        self._reported: Generation | None = None  # whose prompt the progress bar follows

    def check_open(self) -> None:
        if self.closed:
            raise MobileLLMError("This model has been closed. Open it again with LLM().")

    def add(self, generation: Generation) -> None:
        is_late = generation.unattended and (self._queued or len(self.generations) >= MOST_ADMITTED)
        (self._queued if is_late else self.generations).append(generation)
        self.latest = lambda: generation.seen
        self.check_open()

    def cancel(self, generation: Generation) -> None:
        """From any thread."""
        was_over, generation.cancelled = generation.over, True
        if not was_over:
            self.interrupt.set()
            generation.reader.set()

    def wait_any(self, generations: Sequence[Generation]) -> None:
        """Return once one of them is readable. An exception cancels them all."""
        woken, nested = generations[0].reader, self._holder == threading.get_ident()
        for generation in generations:
            generation.reader = woken
        try:
            while not any(generation.readable for generation in generations):
                self._refuse_callbacks()
                if self._claims or not self._lock.acquire(blocking=False):
                    woken.wait(LOOK_SECONDS)
                    woken.clear()
                    continue
                self._holder, waiting = threading.get_ident(), self.generations[:]
                with activity.busy():
                    if not any(generation.readable for generation in generations):
                        self._step()
                self._let_go(waiting)
        except BaseException:
            if not nested:
                self._let_go([])
            for generation in generations:
                self.cancel(generation)
            raise
        finally:
            if (reported := self._reported) and reported.over:
                self._report(reported)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """The session, with no batch under way. Replies go on afterwards."""
        self._refuse_callbacks()
        waiting = self.generations[:]
        self._claims.append(claim := object())
        try:
            try:
                while not self._lock.acquire(timeout=LOOK_SECONDS):
                    self.interrupt.set()
            finally:
                self._claims.remove(claim)
            self._holder = threading.get_ident()
            with activity.busy():
                self.check_open()
                with self.surviving():
                    self._collect(pace=False)
                    self._retire()
                self._make_pieces()
                yield
        finally:
            self._let_go(waiting)

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """If the device fails, every reply is read again on the next one."""
        try:
            yield
        except DeviceError as error:
            self.session.fail(error)
            self._running = None
            for generation in self.generations[:]:
                generation.release()

    def latest_entries(self) -> list[Entry]:
        """What is held of the reply that started last: its checkpoints, then itself. For the `exclusive` user."""
        tokens, prompts = self.latest(), self.session.prompts
        for generation in self.generations[-1:]:
            if generation.state and generation.seen == tokens:
                state = self.session.cache.fork(generation.state)
                if self.session.cache.earliest(state) <= len(tokens):
                    self.session.cache.truncate(state, len(tokens))
                    prompts.add(generation.entry(state, len(tokens)))
        return prompts.lineage(tokens)

    def forget(self, keep: Sequence[int] = ()) -> None:
        """Drop all that has been read, but for what can be had of `keep`."""
        with self.exclusive():
            self.session.prompts.keep_only(list(keep))
            for generation in self.generations[:]:
                generation.release()
            self.latest = list

    def look(self, pictures: PromptPictures, is_over: Callable[[], bool] = bool) -> None:
        """Encodes the next tile. For the thread that holds the session, with no batch under way."""
        session, tile, total = self.session, pictures.unencoded()[0], 100 * pictures.new_tiles
        self.vision.load(tile, session)
        began = running_time()

        def go_on() -> bool:
            nonlocal began
            session.governor.pace(0, running_time() - began, self.interrupt)
            session.listeners.progress(LOOKING, round(100 * pictures.tiles_done()), total)
            began = running_time()
            return not is_over()

        session.listeners.progress(LOOKING, round(100 * pictures.tiles_done()), total)
        self.vision.encode(tile, session, go_on)
        if is_over() or not pictures.unencoded():
            session.listeners.progress(LOOKING, total, total)
            self.vision.trim(session)
        session.governor.pace(0, running_time() - began, self.interrupt)

    def close(self) -> None:
        self._cancel_all()
        with self.exclusive():
            self.closed = True
            self._cancel_all()
            self.generations.clear()
            self._queued.clear()
            self.session.close()
            self.vision.close()

    def _cancel_all(self) -> None:
        for generation in [*self._queued.copy(), *self.generations[:]]:
            if not generation.over:
                self.cancel(generation)

    def _refuse_callbacks(self) -> None:
        if self._holder == threading.get_ident():
            raise MobileLLMError("A notify or progress callback cannot use the model. Do that after it returns.")

    def _let_go(self, waiting: list[Generation]) -> None:
        """Releases the lock if this thread has it. Ctrl-C can come at any line, so it is safe to call again."""
        if self._holder == threading.get_ident():
            self._holder = None
        with contextlib.suppress(RuntimeError):
            self._lock.release()
        for generation in {*waiting, *self.generations[:]}:
            generation.reader.set()

    def _step(self) -> None:
        self.check_open()
        self.interrupt.clear()
        with self.surviving():
            self._collect(pace=True)
            self._retire()
            self._admit()
            self._launch()
        self._make_pieces()
        if not self._running:
            with self.surviving():
                self._retire()

    def _admit(self) -> None:
        """Only started replies count, as the others may wait for their readers for ever."""
        room = MOST_ADMITTED - sum(each.unattended for each in self.generations[:]) if self._queued else 0
        for _ in range(min(room, len(self._queued))):
            if self._queued[0] not in self.generations:  # Ctrl-C may have come before the next line
                self.generations.append(self._queued[0])
            self._queued.popleft()

    def _collect(self, *, pace: bool) -> None:
        """Wait for the batch under way, and sample from it."""
        running, returned = self._running, running_time()
        if running is None or all(part.generation.over for part in running.parts):
            self._running = None
            return
        if any(part.extension.outputs for part in running.parts):
            found = running.outputs.candidates()
        else:
            found = []
            running.outputs.wait()
        waited, self._running = running_time() - returned, None
        # The device also worked while the readers had the last tokens, but for how long is known only if it still does.
        seconds = running.submitted - running.began + waited + min(waited, returned - running.submitted)

        first = decoded = 0
        made = []
        for part in running.parts:
            generation, before = part.generation, len(part.generation.tokens)
            if part.extension.outputs and not generation.over:
                with self._updating(generation):
                    generation.sample(running.outputs, found, first, self.speculator.guesses(part, found[first:]))
            first += part.extension.outputs
            made.append(len(generation.tokens) - before)
            decoded += made[-1] if before > generation.prompt_tokens else 0
        self.speculator.read_hidden(running.parts, running.outputs)
        self.speculator.record(running.parts, made, seconds, timed=pace and bool(decoded))
        if running.prefill:
            self._report(running.parts[0].generation)
        if pace:
            self.session.governor.sequences = len(running.parts)
            self.session.governor.pace(decoded, seconds, self.interrupt)

    def _launch(self) -> None:
        session, active = self.session, self.batcher.active()
        new = [not generation.state for generation in active]
        beginning = not self._begun or all(new) or (any(new) and session.governor.low_battery)
        if active and beginning and not self.interrupt.is_set():
            session.governor.begin(self.interrupt)
        self._begun = bool(active) and not self.interrupt.is_set()
        if not self._begun:
            return
        try:
            session.recover(idle=not any(generation.state for generation in self.generations[:]))
        except MobileLLMError as error:
            self._make_pieces()
            for generation in self.generations[:]:
                generation.end("error", error)
            return
        self.speculator.follow_device()
        if any(new):
            self.vision.trim(session)
        if looking := next((each for each in active if each.pictures.unencoded()), None):
            with self._updating(looking):
                self.look(looking.pictures, lambda: looking.over)
        began = running_time()
        if planned := self.batcher.next_batch([each for each in active if not each.over]):
            batch, parts = planned
            outputs = session.executable.run(batch, session.cache)
            for generation, extension, _ in parts:
                generation.held = min(extension.sequence.length, len(generation.tokens))
            self._running = Running(outputs, parts, batch.prefill, began, running_time())

    def _make_pieces(self) -> None:
        under_way = [part.generation for part in self._running.parts] if self._running else []
        for generation in self.generations[:]:
            if generation.sampled:
                with self._updating(generation):
                    generation.make_pieces(self.session.governor.low_battery)
            elif generation.done and generation not in under_way:
                generation.end("length")  # no token was asked for

    def _retire(self) -> None:
        """What the ended replies have read goes to the prompt cache. No batch is under way."""
        for generation in [each for each in self.generations[:] if each.over]:
            if generation.state:
                generation.rewind(self.session.cache, len(generation.seen))
            if state := generation.state:
                state.committed = state.length  # or what the next turn can reuse would depend on the last draft
                self.session.prompts.add(generation.entry(state, generation.held))
            generation.state = None
            self.speculator.forget(generation)
            self.generations.remove(generation)
            for other in self.generations[:]:
                other.displaced = False

    def _report(self, generation: Generation) -> None:
        total = generation.prompt_tokens - generation.cached_tokens
        if generation.held < generation.prefill_end - FEW_TOKENS and not generation.over:
            self._reported = generation
            self.session.listeners.progress(READING, max(0, generation.held - generation.cached_tokens), total)
        elif self._reported:
            self._reported = None
            self.session.listeners.progress(READING, total, total)

    @contextlib.contextmanager
    def _updating(self, generation: Generation) -> Iterator[None]:
        """A reply's own fault ends it alone. So does Ctrl-C, which may leave its sampler or its text half changed."""
        try:
            yield
        except DeviceError:
            raise
        except Exception as error:
            generation.end("error", error)
        except BaseException:
            generation.cancelled = True
            raise
