"""The names of a split GGUF's parts: NAME-00001-of-00003.gguf."""

import re

PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})(?P<tail>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE | re.ASCII)


def part_names(name: str) -> list[str]:
    """All the parts, in order, given any one of them. A file that is not named as a part is its own only part."""
    if not (match := PART.fullmatch(name)) or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{number + 1:05}{match['tail']}" for number in range(int(match["count"]))]
