"""The models on offer. Each is loaded when it is asked for, and freed when it is idle or its memory is needed.

All but the loading and freeing themselves happens on the event loop.
"""

import asyncio
import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mobile_llm.apps import lazy_embedder, model_card
from mobile_llm.apps.lazy_embedder import LazyEmbedder
from mobile_llm.apps.parameters import UnknownModelError, is_placeholder, model_names
from mobile_llm.device import heap, ram
from mobile_llm.engine import saved
from mobile_llm.engine.embedder import Embedder
from mobile_llm.engine.llm import DEFAULT_CONTEXT, LLM
from mobile_llm.errors import MobileLLMError
from mobile_llm.selection.budget import TooLarge
from mobile_llm.server.failures import Failure
from mobile_llm.server.jobs import RETRY_SECONDS
from mobile_llm.weights import store

IDLE_MINUTES = 5
LOOK_SECONDS = 5.0  # between looks at the free memory, while a model is loaded
SPARE_BYTES = 768 << 20  # that must stay free for a model to be loaded beside another
LOW_BYTES, LOW_IDLE_SECONDS = 300 << 20, 20.0  # with less free than that, a model is kept no longer than this
MAX_WAITING = 64  # requests, for one model to load
HOSTED_EMBEDDER = re.compile("text-embedding-.*")  # apps send these when they cannot be told another name


@dataclass(eq=False)
class Slot:
    """A model on offer, loaded or not."""

    name: str
    path: Path
    card: model_card.Card | None  # None if the file is gone, though it is still open
    is_embedder: bool
    aliases: Iterable[str] = ()
    model: Any = None  # an LLM or an Embedder
    users: int = 0
    waiting: int = 0
    leaving: bool = False  # it takes no more users, and is freed when the last has gone
    used_at: float = 0.0
    keep_alive: float = 0.0  # seconds
    wanted_context: int = 0  # the longest that a request has asked for since the model was last idle
    tried_context: int = 0  # what that was when the model was loaded
    worth_saving: bool = False  # its prompt cache
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # of those who wait for it

    @property
    def modified(self) -> float:
        with contextlib.suppress(OSError):
            return self.path.stat().st_mtime
        return 0.0

    @property
    def trained_context(self) -> int:
        return self.card.context if self.card else 0

    def is_short_of(self, context: int) -> bool:
        """Whether loading it again might give it that context."""
        return bool(self.model) and context > max(self.model.context, self.tried_context)

    def seconds_left(self, most: float = math.inf) -> float:
        return min(self.keep_alive, most) - (0 if self.users else time.time() - self.used_at)

    def answers_to(self, name: str) -> bool:
        own = (each.lower().removesuffix(":latest") for each in (self.name, *self.aliases))
        return name.lower().removesuffix(":latest") in own


class Models:
    """`open_llm(path, is_own, context)` loads a file with at least that context, or its usual one if that is longer.

    `is_own` says that it is the one that the server was started with.
    Prompt caches are saved under `audience`, so that those of one kind of client never serve another.
    """

    def __init__(
        self,
        open_llm: Callable[[Path, bool, int], LLM],
        embedder: LazyEmbedder | None = None,
        idle_seconds: float = IDLE_MINUTES * 60,
        audience: str = "key",
    ) -> None:
        self.open_llm, self.embedder = open_llm, embedder or LazyEmbedder()
        self.idle_seconds, self.audience = idle_seconds, audience
        self.own: list[Slot] = []  # those that the server was started with
        self.slots: dict[Path, Slot] = {}
        self.on_empty: Callable[[], None] = lambda: None  # called on a thread, once no model is loaded
        self._changing = asyncio.Lock()  # one model at a time is loaded or freed
        self._released = asyncio.Event()

    def add(self, model: LLM | Embedder) -> None:
        """A loaded model, which becomes the default of its kind."""
        card = model_card.read(model.path) if model.path.exists() else None
        slot = Slot(model.name, model.path, card, isinstance(model, Embedder), model_names(model), model)
        slot.used_at, slot.keep_alive = time.time(), self.idle_seconds
        self.slots[slot.path] = slot
        self.own.append(slot)
        if isinstance(model, LLM):
            model.load_state(self._state_name(slot))

    @property
    def loaded(self) -> list[Slot]:
        """The one used longest ago first."""
        return sorted((slot for slot in self.slots.values() if slot.model), key=lambda slot: slot.used_at)

    async def offered(self) -> list[Slot]:
        found = []
        for name, path, card in await asyncio.to_thread(on_this_device):
            slot = self.slots.setdefault(path, Slot(name, path, card, card.is_embedder))
            slot.card, slot.aliases = card, {*slot.aliases, name, path.name, path.stem}
            found.append(slot)
        return list(dict.fromkeys([*self.own, *found]))

    async def find(self, name: str | None, *, embedder: bool | None = False) -> Slot:
        """Only a name on offer is known, so nothing is ever downloaded or opened by its path. None is either kind."""
        unnamed = not name or is_placeholder(name) or bool(embedder and HOSTED_EMBEDDER.fullmatch(name))
        slot = named(name, [*self.own, *self.loaded]) if name else self._default(self.own, bool(embedder))
        if not slot:
            slots = await self.offered()
            slot = named(name, slots) or (self._default(slots, bool(embedder)) if unnamed else None)
            if not slot and name and (path := await asyncio.to_thread(store.find_named, name)):
                slot = self.slots.get(path)
            if not slot:
                raise unknown(None if unnamed else name, slots, bool(embedder))
        if embedder is not None and slot.is_embedder != embedder:
            kind = "an embedding model" if slot.is_embedder else "a language model"
            raise Failure(400, f"{slot.name} is {kind}. Name one of the other kind.", param="model")
        return slot

    async def find_or_default(self, stored_name: str | None) -> Slot:
        """The model that a saved chat names, by its name or its path, if it is on offer."""
        with contextlib.suppress(UnknownModelError, Failure):
            name = Path(stored_name).stem if stored_name and stored_name.startswith("/") else stored_name
            return await self.find(name)
        return await self.find(None)

    async def acquire(self, slot: Slot, keep_alive: float | None = None, context: int | None = None) -> Any:
        """The loaded model, which stays so until `release`. It holds `context` if its training and the memory allow."""
        context = 0 if slot.is_embedder else min(context or 0, slot.trained_context)
        if slot.model is None or slot.leaving or slot.is_short_of(context):
            if slot.waiting >= MAX_WAITING:
                message = f"{MAX_WAITING} requests are waiting for {slot.name} to load. Try again shortly."
                raise Failure(429, message, "queue_full", retry_after=RETRY_SECONDS)
            slot.waiting += 1
            try:
                if context:
                    await self._lengthen(slot, context)
                async with slot.turn:
                    if slot.model is None or slot.leaving:
                        async with self._changing:
                            await self._load(slot)
            finally:
                slot.waiting -= 1
        slot.users += 1
        slot.keep_alive, slot.worth_saving = self.idle_seconds if keep_alive is None else keep_alive, True
        return slot.model

    def release(self, slot: Slot) -> None:
        slot.users -= 1
        slot.used_at = time.time()
        self._released.set()

    async def unload(self, slot: Slot) -> None:
        """At once, or else when its last user has gone."""
        slot.keep_alive = 0.0
        async with self._changing:
            if slot.model and not (slot.users or slot.waiting):
                await self._free(slot)
                if not slot.waiting:
                    slot.wanted_context = 0

    async def forget_prompts(self) -> None:
        """A deleted chat must not live on in a saved prompt cache."""
        for slot in await self.offered():
            slot.worth_saving = False
            await asyncio.to_thread(saved.remove, self._state_name(slot))

    async def free_the_idle(self) -> None:
        """For as long as the server runs. With no model loaded, it never wakes."""
        while True:
            self._released.clear()
            most = LOW_IDLE_SECONDS if ram.available_bytes() < LOW_BYTES else math.inf
            for slot in self.loaded:
                if not slot.users and slot.seconds_left(most) <= 0:
                    await self.unload(slot)
            waits = [max(0.05, min(LOOK_SECONDS, slot.seconds_left(most))) for slot in self.loaded if not slot.users]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(waits, default=None)):
                    await self._released.wait()

    def close(self) -> None:
        for slot in self.loaded:
            self._close(slot)

    def _default(self, slots: list[Slot], embedder: bool) -> Slot | None:
        """The server's own; or else the language model that was used, or failing that stored, last."""
        slots = [slot for slot in slots if slot.is_embedder == embedder]
        if own := [slot for slot in slots if slot in self.own]:
            return own[0]
        if embedder:  # vectors of two models do not compare, so it never depends on what was used last
            return named(self.embedder.model or lazy_embedder.DEFAULT, slots)
        return max(slots, key=lambda slot: (slot.used_at, slot.modified), default=None)

    async def _lengthen(self, slot: Slot, context: int) -> None:
        """See to it that the model is loaded for this context, or else not loaded."""
        async with self._changing:  # it may be loading now
            if slot.is_short_of(context):
                await self._free(slot)
        slot.wanted_context = max(slot.wanted_context, context)

    async def _load(self, slot: Slot) -> None:
        size = slot.card.size if slot.card else 0
        while self.loaded and ram.available_bytes() < size + (0 if slot.is_embedder else SPARE_BYTES):
            await self._make_room()
        context = slot.tried_context = slot.wanted_context
        while True:
            try:
                slot.model = await asyncio.to_thread(self._open, slot, context)
                return
            except TooLarge as error:
                if not (self.loaded or context):
                    raise Failure(503, str(error), "out_of_memory", retry_after=RETRY_SECONDS) from None
            if self.loaded:
                await self._make_room()
            else:  # apps ask for far more than they use
                context = context // 2 if context > 2 * DEFAULT_CONTEXT else 0

    async def _make_room(self) -> None:
        slot = min(self.loaded, key=lambda slot: bool(slot.users or slot.waiting))
        await self._free(slot)

    async def _free(self, slot: Slot) -> None:
        async with slot.turn:  # those who waited for it are served first
            slot.leaving = True
        try:
            while slot.users:
                await asyncio.sleep(0.05)
            await asyncio.to_thread(self._close, slot)
        finally:
            slot.leaving = False
        await asyncio.to_thread(self._give_back, not self.loaded)

    def _open(self, slot: Slot, context: int) -> LLM | Embedder:
        if not slot.path.exists():
            raise UnknownModelError("model", f"The file of {slot.name} is gone. Pull it again.", "model_not_found")
        is_own = slot in self.own
        model = self.embedder.open(slot.path) if slot.is_embedder else self.open_llm(slot.path, is_own, context)
        model.name = slot.name
        if isinstance(model, LLM):
            model.load_state(self._state_name(slot))
        return model

    def _close(self, slot: Slot) -> None:
        model, slot.model = slot.model, None
        with contextlib.suppress(MobileLLMError), model:  # a device that has failed has nothing to save
            if slot.worth_saving and not slot.is_embedder:
                model.save_state(self._state_name(slot))

    def _give_back(self, is_empty: bool) -> None:
        if is_empty:
            self.on_empty()
        heap.trim()

    def _state_name(self, slot: Slot) -> str:
        return f"serve {self.audience} {os.path.abspath(slot.path)}"


def named(name: str | None, slots: list[Slot]) -> Slot | None:
    return next((slot for slot in slots if name and slot.answers_to(name)), None)


def on_this_device() -> list[tuple[str, Path, model_card.Card]]:
    """Less the files that are not models, or are damaged."""
    found = []
    for model in store.available():
        with contextlib.suppress(MobileLLMError):
            found.append((model.name, model.path, model_card.read(model.path)))
    return found


def unknown(name: str | None, slots: list[Slot], embedder: bool) -> UnknownModelError:
    names = ", ".join(repr(slot.name) for slot in slots if slot.is_embedder == embedder)
    if name and names:
        message = f"mobile-llm runs {names}, not {name[:80]!r}. Ask for one of those, or `mobile-llm pull` it first."
    elif embedder:
        message = f"There is no default embedding model. Run {lazy_embedder.OFFER}, or give `serve` --embedder."
    else:
        message = "No language model is stored. See `mobile-llm list --catalogue`, then `mobile-llm pull NAME`."
    return UnknownModelError("model", message, "model_not_found")
