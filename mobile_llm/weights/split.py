"""The names of a split GGUF's parts: NAME-00001-of-00003.gguf."""

import re
from collections.abc import Iterator

PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})(?P<tail>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE | re.ASCII)


def part_names(name: str) -> Iterator[str]:
    """All the parts, in order, given any one of them. A file that is not named as a part is its own only part."""
    if (match := PART.fullmatch(name)) and 1 <= int(match["number"]) <= int(match["count"]):
        for number in range(int(match["count"])):
            yield f"{match['stem']}-{number + 1:05}{match['tail']}"
    else:
        yield name
