"""The files of a folder, less those that are hidden or that Git ignores."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mobile_llm.errors import MobileLLMError

MAX_FILES = 50_000
MAX_DEPTH = 32
MAX_IGNORE_BYTES = 1_000_000

Rules = list[tuple[str, Any]]  # a folder with its last slash, and its pathspec.GitIgnoreSpec; the outermost first


def absolute(path: Path) -> Path:
    """A file that is a link keeps its own name."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def files_in(root: Path, warn: Callable[[str], None]) -> list[Path]:
    """In a fixed order. A file that is named is taken as it is; `warn` is told of what is passed over in a folder."""
    if not root.is_dir():
        return [root]
    found = []
    for path in _walk(str(root), _rules_above(root), 0, warn):
        found.append(Path(path))
        if len(found) > MAX_FILES:
            raise MobileLLMError(f"{root} has more than {MAX_FILES:,} files. Name a folder inside it.")
    return found


def _walk(folder: str, rules: Rules, depth: int, warn: Callable[[str], None]) -> Iterator[str]:
    if depth > MAX_DEPTH:
        return warn(f"{folder} is more than {MAX_DEPTH} folders deep. Name it by itself.")
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        return warn(f"Cannot read {folder}: {error.strerror}.")
    if any(entry.name in (".git", ".gitignore") for entry in entries):
        rules = [*rules, *_rules_of(Path(folder))]
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name.startswith(".") or _is_ignored(entry.path + "/" * is_folder, rules):
            continue
        if is_folder:
            yield from _walk(entry.path, rules, depth + 1, warn)
        elif entry.is_file(follow_symlinks=False):
            yield entry.path
        else:  # a link in a folder from elsewhere could lead to any of the user's files
            warn(f"{entry.path} is a link or a special file. Name it by itself to have it read.")


def _rules_above(root: Path) -> Rules:
    """Those of the repository that the folder is in. A folder that they ignore was asked for, so it is free of them."""
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    rules = [rule for folder in reversed(root.parents) if folder.is_relative_to(top) for rule in _rules_of(folder)]
    return [] if _is_ignored(f"{root}/", rules) else rules


def _rules_of(folder: Path) -> Rules:
    import pathspec

    lines = []
    for path in (folder / ".git/info/exclude", folder / ".gitignore"):
        with contextlib.suppress(OSError):
            if path.is_file():
                with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                    lines += file.read(MAX_IGNORE_BYTES).splitlines()
    patterns: list[Any] = []
    for line in lines:
        with contextlib.suppress(ValueError):  # Git passes over a malformed pattern too
            patterns += pathspec.GitIgnoreSpec.from_lines([line]).patterns
    return [(os.path.join(folder, ""), pathspec.GitIgnoreSpec(patterns))] if patterns else []


def _is_ignored(path: str, rules: Rules) -> bool:
    """The innermost rule that matches decides."""
    verdicts = (spec.check_file(path.removeprefix(folder)).include for folder, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)
