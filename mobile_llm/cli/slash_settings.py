"""The slash commands that change a chat's settings."""

from typing import Any

import click

from mobile_llm.cli import options
from mobile_llm.cli.conversation import Conversation
from mobile_llm.errors import MobileLLMError

SETTINGS = options.SAMPLING | {"think": options.CONVERSATION["think"]} | options.ENGINE


def set_setting(talk: Conversation, argument: str) -> None:
    """`/set`, `/set NAME`, `/set NAME VALUE`, or `/set NAME -` for the default."""
    if not argument:
        chosen = options.given({**talk.flags, **talk.chat.settings}, SETTINGS)
        for name in chosen:
            talk.view.note(describe(talk, name), style="")
        others = ", ".join(name for name in SETTINGS if name not in chosen)
        return talk.view.note(f"At their defaults: {others}.\n/set NAME VALUE changes one, and - resets it.")
    word, _, text = argument.replace("=", " ", "=" in argument.split()[0]).partition(" ")
    name, text = word.lower().lstrip("-").replace("-", "_"), text.strip()
    if name not in SETTINGS:
        import difflib

        close = difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0.5)
        raise MobileLLMError(
            f"There is no setting {word[:40]}. " + (f"Try {close[0]}." if close else "/set lists them.")
        )
    if text:
        talk.change_setting(name, None if text == "-" else value_of(name, text))
    talk.view.note(describe(talk, name), style="")
    if not text:
        talk.view.note(SETTINGS[name].help)


def think(talk: Conversation, argument: str) -> None:
    set_setting(talk, f"think {argument}")


def value_of(name: str, text: str) -> Any:
    flag = SETTINGS[name]
    try:
        value = flag.type.convert(text, None, None)
    except click.BadParameter as error:
        raise MobileLLMError(f"{name}: {error.message.rstrip('.')}. {flag.help}") from None
    return [value.replace("\\n", "\n")] if flag.multiple else value


def describe(talk: Conversation, name: str) -> str:
    value = {**talk.flags, **talk.chat.settings}.get(name)
    if value is None:
        return f"{name}: the default"
    if isinstance(value, bool):
        return f"{name}: {'on' if value else 'off'}"
    return f"{name}: {' '.join(map(repr, value)) if SETTINGS[name].multiple else value}"
