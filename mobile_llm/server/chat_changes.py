"""What the page may change in a saved chat: its title, its system message, and the options of its replies."""

from collections.abc import Mapping
from typing import Any

from mobile_llm.apps import chats
from mobile_llm.apps.parameters import TEXT
from mobile_llm.engine.options import RULES, SWITCH, Rule, check, whole
from mobile_llm.errors import MobileLLMError

# As strict as the terminal is with a chat's settings, which it must be able to resume.
SETTINGS = {
    "temperature": RULES["temperature"],
    "top_p": RULES["top_p"],
    "max_tokens": Rule("a whole number, 1 or more", whole(1)),
    "seed": Rule("a whole number, -1 or more", whole(-1)),
    "think": SWITCH,
}
CHANGES = SETTINGS | {"title": TEXT, "system": TEXT}


def apply(chat: chats.Chat, changes: Mapping[str, Any]) -> None:
    """All of them or none. A setting that is None goes back to its default."""
    for name, value in changes.items():
        if name not in CHANGES:
            raise MobileLLMError(f"A chat has no setting {name[:40]!r}. Use these: {', '.join(CHANGES)}.")
        check(name, value, CHANGES[name], optional=name in SETTINGS)
    if "title" in changes:
        chat.rename(changes["title"])
    if "system" in changes:
        chat.set_system(changes["system"])
    settings = chat.settings | {name: value for name, value in changes.items() if name in SETTINGS}
    chat.settings = {name: value for name, value in settings.items() if value is not None}
