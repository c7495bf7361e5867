"""The embedding model that goes with a chat or a server. It is loaded when first needed."""

import os
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mobile_llm.engine.embedder import Embedder

DEFAULT, NONE = "all-minilm", "none"
OFFER = f"`mobile-llm pull {DEFAULT}` (91 MB to download, 25 MB stored)"


class LazyEmbedder:
    """With no `model` it is the default, once that is stored: only a model that was named is ever downloaded.

    `settings` are Embedder's keywords.
    """

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        self.model, self._settings = model, settings
        self._loaded: Embedder | None = None
        self._lock = threading.Lock()

    def open(self, model: str | os.PathLike[str]) -> "Embedder":
        """Any model under these settings, for the caller to close."""
        from mobile_llm.engine.embedder import Embedder

        embedder = Embedder(model, **self._settings)
        embedder.listeners.on_progress = None  # its callers show the progress of their whole jobs
        return embedder

    def get(self) -> "Embedder | None":
        from mobile_llm.weights import store

        with self._lock:
            if not self._loaded and self.model != NONE:
                name = self.model or next((each.name for each in store.stored() if each.name == DEFAULT), None)
                if name:
                    self._loaded = self.open(name)
            return self._loaded

    def close(self) -> None:
        with self._lock:
            if self._loaded:
                self._loaded.close()
            self._loaded = None
