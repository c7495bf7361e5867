"""Kernel source: .cl files, specialised by the constants that are put before them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

CL = Path(__file__).parent / "cl"
Constants = Mapping[str, int | str]

COMMENT = re.compile(r" *//.*")
DEFINITION = re.compile(r"^(?:#define |(?:INLINE|KERNEL) \w+ )(\w+)", re.MULTILINE)
ERROR_LINE = re.compile(r":(\d+):\d+: (?:fatal )?error")
NAME = re.compile(r"(?<![\w.])([A-Za-z_]\w*)")


@dataclass(frozen=True)
class Kernel:
    """One entry point with all its constants. A config puts its prelude before it."""

    name: str  # begins with the job
    text: str
    vector: int
    lanes: int
    origins: tuple[str, ...] = field(default=(), compare=False)  # the template and line of each line of the text

    def locate(self, error: str) -> str:
        """The template's file and line for a compiler's error, or else where the kernel begins."""
        found = ERROR_LINE.search(error)
        if found and 0 < int(found[1]) <= len(self.origins):
            return f"{self.name}, at {self.origins[int(found[1]) - 1]}"
        lines = zip(self.text.split("\n"), self.origins, strict=False)
        return next((f"{self.name}, from {origin}" for line, origin in lines if f" {self.name}(" in line), self.name)


@cache
def read(path: Path) -> str:
    return COMMENT.sub("", path.read_text(encoding="utf-8"))


def defines(constants: Constants) -> str:
    return "".join(f"#define {name} {v if isinstance(v, str) else int(v)}\n" for name, v in constants.items())


def renamed(text: str, suffix: str) -> str:
    """The text with a suffix on every macro and function that it defines, so that a program can hold it twice."""
    own = set(DEFINITION.findall(text))
    return "".join([part + suffix if part in own else part for part in NAME.split(text)])
