"""Chooses the passages that best answer a question, and keeps their vectors up to date meanwhile."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mobile_llm.apps.documents import index
from mobile_llm.apps.documents.index import Found, Index, Scope
from mobile_llm.apps.documents.passages import sentences
from mobile_llm.apps.lazy_embedder import OFFER, LazyEmbedder
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.embedder import Embedder

Progress = Callable[[str, int, int], None]

CANDIDATES = 60  # of each ranking
# Reciprocal rank fusion. With the usual 60, two middling ranks would beat a first, and a question in other words than
# its answer's has only the one.
FUSION_OFFSET = 1
WORDS_WEIGHT, EARLIER_WEIGHT = 0.35, 0.4  # beside the meaning of the question itself
FOLLOW_UP_WORDS = 7  # a question of no more may lean on the one before
WITH_NEIGHBOURS = 2  # of the best passages: what matches may be only a part of the answer, or its heading
BATCH = 32  # passages to a transaction
LOOK_SECONDS = 0.2


class Search(NamedTuple):
    found: list[Found]  # the best first
    total: int  # passages in all
    by_meaning: bool
    note: str  # why not by meaning


class Library:
    """The index is brought up to date before each search. Embedding goes on in the background, while not `busy`."""

    def __init__(self, embedder: LazyEmbedder, busy: Callable[[], bool] = lambda: False) -> None:
        self.embedder, self._busy = embedder, busy
        self._turn = threading.Lock()  # the background's thread is started and stopped by one caller at a time
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def search(
        self,
        roots: Sequence[Path],
        question: str,
        earlier: str = "",
        *,
        patience: float,
        warn: Callable[[str], None],
        progress: Progress,
    ) -> Search:
        """It spends up to `patience` seconds on embedding what is new. While any is left, words alone are used."""
        with self._turn:
            self._stop_background()
            try:
                return self._search(roots, question, earlier, patience, warn, progress)
            except index.DamagedIndexError:
                return self._search(roots, question, earlier, patience, warn, progress)

    def prepare(self, roots: Sequence[Path], warn: Callable[[str], None], progress: Progress) -> int:
        """Indexes the files ahead of a question, and counts their passages."""
        with self._turn:
            self._stop_background()
            with index.opened() as opened:
                total = opened.count(opened.update(roots, warn, progress))
        if self.embedder.get():
            self.embed_in_background(roots)
        return total

    def embed_in_background(self, roots: Sequence[Path]) -> None:
        """A failure ends it without a word: the next search meets the same one, and reports it."""

        def work(stop: threading.Event) -> None:
            with contextlib.suppress(MobileLLMError, OSError), index.opened() as opened:
                if embedder := self.embedder.get():
                    for _ in embed_missing(opened, opened.scope_of(roots), embedder, stop):
                        while self._busy() and not stop.wait(LOOK_SECONDS):
                            pass

        with self._turn:
            self._stop_background()
            self._stop = threading.Event()
            self._thread = threading.Thread(target=work, args=(self._stop,), name="embedding", daemon=True)
            self._thread.start()

    def close(self) -> None:
        with self._turn:
            self._stop_background()
            self.embedder.close()

    def _stop_background(self) -> None:
        if self._thread:
            self._stop.set()
            self._thread.join()
            self._thread = None

    def _search(
        self,
        roots: Sequence[Path],
        question: str,
        earlier: str,
        patience: float,
        warn: Callable[[str], None],
        progress: Progress,
    ) -> Search:
        questions = {question: 1.0}
        if earlier and earlier != question and len(question.split()) <= FOLLOW_UP_WORDS:
            questions[f"{earlier}\n{question}"] = EARLIER_WEIGHT
        with index.opened() as opened:
            scope = opened.update(roots, warn, progress)
            total = opened.count(scope)
            embedder, note = self._caught_up(opened, scope, total, patience, progress)
            rankings = [
                (opened.by_words(scope, text, CANDIDATES), WORDS_WEIGHT * weight) for text, weight in questions.items()
            ]
            if embedder:
                vectors = embedder.embed(list(questions), kind="query", truncate=True)
                nearest = opened.by_meaning(scope, key_of(embedder), vectors, CANDIDATES)
                rankings += zip(nearest, questions.values(), strict=True)
            best = fused(rankings) or opened.openings(scope, CANDIDATES)
            beside = [other for passage in best[:WITH_NEIGHBOURS] for other in opened.neighbours(passage)]
            best[2 * WITH_NEIGHBOURS : 2 * WITH_NEIGHBOURS] = beside
            return Search(list(opened.fetch(best).values()), total, bool(embedder), note)

    def _caught_up(
        self, opened: Index, scope: Scope, total: int, patience: float, progress: Progress
    ) -> tuple["Embedder | None", str]:
        """The embedder, if it has embedded every passage; or else why not."""
        embedder = self.embedder.get() if total else None
        if embedder is None:
            return None, "" if self.embedder.model or not total else f"To search by meaning too, run {OFFER}."
        if refusal := embedder.governor.refusal():
            return None, refusal.reason
        time_up, left = threading.Event(), len(opened.unembedded(scope, key_of(embedder)))
        timer = threading.Timer(patience, time_up.set)  # it also ends a pause for heat
        timer.daemon = True
        try:
            if left:
                timer.start()
                for left in embed_missing(opened, scope, embedder, time_up):
                    progress("Embedding", total - left, total)
        finally:
            timer.cancel()
            progress("Embedding", total, total)
        if left:
            return None, f"{100 * (total - left) // total}% are embedded so far; `mobile-llm index PATH` does the rest."
        return embedder, ""


def key_of(embedder: "Embedder") -> str:
    """What a stored vector depends on."""
    return embedder.identity[:16]


def embed_missing(opened: Index, scope: Scope, embedder: "Embedder", stop: threading.Event) -> Iterator[int]:
    """Gives the number of passages that are left, before each batch and at the end.

    Each sentence gets a vector. In that of a whole passage, one fact is lost among the others.
    """
    missing = opened.unembedded(scope, key_of(embedder))
    for start in range(0, len(missing), BATCH):
        yield len(missing) - start
        found = opened.fetch(missing[start : start + BATCH])
        own = {passage: sentences(each.passage.text) for passage, each in found.items()}
        texts = [text for some in own.values() for text in some]
        try:
            vectors = embedder.embed(texts, kind="document", truncate=True, cancel=stop)
        except MobileLLMError:
            if stop.is_set():
                return
            raise
        ends = zip(own.items(), accumulate(map(len, own.values())), strict=True)
        opened.add_vectors(key_of(embedder), {passage: vectors[end - len(some) : end] for (passage, some), end in ends})
    yield 0


def fused(rankings: Sequence[tuple[Sequence[int], float]]) -> list[int]:
    """Each ranking has a weight."""
    scores: dict[int, float] = defaultdict(float)
    for ranking, weight in rankings:
        for rank, passage in enumerate(ranking):
            scores[passage] += weight / (FUSION_OFFSET + rank)
    return sorted(scores, key=scores.__getitem__, reverse=True)
