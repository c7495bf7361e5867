"""Which flags a saved chat keeps, and how they rank against the command line and config.toml."""

from collections.abc import Mapping
from typing import Any

import click

from mobile_llm.apps import chats
from mobile_llm.cli import options
from mobile_llm.errors import MobileLLMError

# These decide what the model reads and writes, so they are kept even if they came from config.toml. The others
# describe the phone, and follow that file unless they were given on the command line.
OF_THE_REPLIES = ["context", "kv", "think", *options.SAMPLING]
KEPT = [*options.ENGINE, *OF_THE_REPLIES]


def stored_in(chat: chats.Chat) -> dict[str, Any]:
    try:
        return dict(options.checked_setting(name, value) for name, value in chat.settings.items())
    except ValueError as error:
        path = chats.path_of(chat.id)
        raise MobileLLMError(f"{path}: {str(error).rstrip('.')}.\nCorrect its settings.") from None


def from_flags(flags: Mapping[str, Any], resumed: chats.Chat | None = None) -> dict[str, Any]:
    """A chat's settings: the command line goes before those that it has, and they before config.toml."""
    ctx = click.get_current_context()
    typed = options.given(flags, [name for name in KEPT if options.on_command_line(ctx, name)])
    return options.given(flags, OF_THE_REPLIES) | (stored_in(resumed) if resumed else {}) | typed
