"""The pictures of saved chats. Each is stored once, as it came, and a message lists its own under "pictures"."""

import contextlib
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.storage import data_dir, replacing

if TYPE_CHECKING:
    from mobile_llm.images.picture import Picture

KEY = "pictures"
NAME = re.compile(r"[0-9a-f]{32}\.[a-z]{3,4}")
STRAY_SECONDS = 3600  # after which a picture that no chat lists is taken for that of a killed process


def folder() -> Path:
    return data_dir() / "pictures"


def are_names(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) and NAME.fullmatch(name) for name in names)


def name_of(picture: "Picture") -> str:
    return f"{picture.digest[:32]}.{picture.format.name.lower()}"


def store(pictures: Sequence["Picture"]) -> list[str]:
    """Returns their names."""
    try:
        for picture in pictures:
            folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            with replacing(folder() / name_of(picture)) as file:
                file.write(picture.data)
    except OSError as error:
        raise MobileLLMError(f"The picture is not saved: {error.strerror}. Make room in {folder()}.") from None
    return [name_of(picture) for picture in pictures]


def shown(messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """A transcript as LLM.chat takes it."""
    from mobile_llm.images.sources import with_pictures

    return [
        each | {"content": with_pictures(each["content"], [folder() / name for name in each.get(KEY, [])])}
        for each in messages
    ]


def remove_unlisted(names: Iterable[str], chats: Path) -> None:
    """These and any strays go, unless a file in the folder of chats names them, even a damaged one."""
    with contextlib.suppress(OSError):
        old = (path.name for path in folder().iterdir() if time.time() - path.stat().st_mtime > STRAY_SECONDS)
        unlisted = {*names, *old}
        for path in chats.glob("*.json") if unlisted else ():
            unlisted -= set(NAME.findall(path.read_text("latin-1")))
        for name in unlisted:
            (folder() / name).unlink(missing_ok=True)
