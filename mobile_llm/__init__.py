"""GGUF language models on Android phones. Each public name is imported when first used, so that commands start fast."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mobile_llm.engine.embedder import Embedder
    from mobile_llm.engine.llm import LLM
    from mobile_llm.engine.pieces import Piece
    from mobile_llm.engine.reply import Reply
    from mobile_llm.engine.turns import PromptTooLongError
    from mobile_llm.errors import DeviceError, MobileLLMError
    from mobile_llm.text.tokenizer import Tokenizer

__all__ = ["LLM", "DeviceError", "Embedder", "MobileLLMError", "Piece", "PromptTooLongError", "Reply", "Tokenizer"]

_MODULES = {
    "LLM": "engine.llm",
    "DeviceError": "errors",
    "Embedder": "engine.embedder",
    "MobileLLMError": "errors",
    "Piece": "engine.pieces",
    "PromptTooLongError": "engine.turns",
    "Reply": "engine.reply",
    "Tokenizer": "text.tokenizer",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
