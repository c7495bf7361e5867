"""What a model's name means, and which of a repository's files it picks."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import catalogue
from mobile_llm.weights.split import part_names

REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
LINK = re.compile(
    r"(?:https?://)?(?:huggingface|hf)\.co/(?P<repo>[^/]+/[^/:?#]+)"
    r"(?::(?P<tag>.+)|/(?:blob|resolve)/main/(?P<file>[^?#]+)|/tree/main|/)?(?:[?#].*)?"
)
TYPE = re.compile(r"(?<![A-Z0-9])(?:(?:UD-)?[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4)(?![A-Z0-9])")
COMPANION = re.compile(r"mmproj|imatrix(?:_\w+)?\.gguf$|(?:^|/)mtp[-/]", re.IGNORECASE)  # GGUF files, but not models
PREFERRED_TYPES = ("Q4_0", "Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")


@dataclass(frozen=True)
class Reference:
    source: str  # "owner/repo", or the absolute path of a folder
    tag: str = ""  # a type, or the name of a file

    @property
    def is_folder(self) -> bool:
        return self.source.startswith("/")

    @property
    def key(self) -> str:
        """The same for every spelling of the source."""
        return self.source if self.is_folder else self.source.lower()

    @property
    def name(self) -> str:
        """The shortest way to write it."""
        entry = self.entry
        if entry is None:
            return f"{self.source}:{self.tag}".removesuffix(":")
        return entry.name if self.tag.upper() == entry.type else f"{entry.name}:{self.tag}".removesuffix(":")

    @property
    def entry(self) -> catalogue.Entry | None:
        return next((entry for entry in catalogue.entries() if entry.repo.lower() == self.key), None)

    def picks(self, file: str) -> bool:
        """Whether the tag names this file of the source, or its type."""
        wanted = next(part_names(self.tag)).upper()
        return not wanted or wanted in (type_of(file), file.upper(), PurePosixPath(file).name.upper())


def parse(model: str) -> Reference | Path:
    """A path stands for itself, and need not exist."""
    if "\0" in model:
        raise unknown(model)
    if link := LINK.fullmatch(model):
        model = f"{link['repo']}:{link['tag'] or unquote(link['file'] or '')}"
    source, tag = model.rsplit(":", 1) if ":" in model else (model, "")
    if entry := catalogue.find(source):
        return Reference(entry.repo, tag or entry.type)
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        source, tag = model, ""
    elif os.path.exists(path) or (not tag and source.lower().endswith(".gguf") and not link):
        return Path(path)
    folder = os.path.expanduser(source)
    if not link and (os.path.isdir(folder) or source.startswith(("/", "./", "../", "~"))):
        return Reference(os.path.realpath(folder), tag)
    if REPO.fullmatch(source):
        return Reference(source, tag)
    raise unknown(model)


def unknown(model: str) -> MobileLLMError:
    import difflib

    close = difflib.get_close_matches(model[:100].lower(), [entry.name for entry in catalogue.entries()], n=1)
    return MobileLLMError(
        f"There is no model or file named {model[:100]!r}." + (f" Did you mean {close[0]}?" if close else "") + "\n"
        "Give a short name from `mobile-llm list --catalogue`, a .gguf file, or OWNER/REPO:TYPE."
    )


def type_of(file: str) -> str:
    """The quantisation that a file's name claims, or ""."""
    return ["", *TYPE.findall(file.upper())][-1].replace("FP16", "F16").replace("FP32", "F32")


def preference(file: str) -> int:
    """Lower is better."""
    type = type_of(file)
    return PREFERRED_TYPES.index(type) if type in PREFERRED_TYPES else len(PREFERRED_TYPES)


def gguf_models(files: Iterable[str]) -> list[str]:
    """One file, or first part, for each language model among these."""
    found = (file for file in files if file.lower().endswith(".gguf") and not COMPANION.search(file))
    return sorted({next(part_names(file)) for file in found})


def choose(reference: Reference, models: list[str]) -> str:
    """The one of `gguf_models` that is meant."""
    entry = reference.entry
    if entry and entry.file in models and reference.picks(entry.file):
        return entry.file
    matches = [file for file in models if reference.picks(file)]
    if not matches:
        offered = list(dict.fromkeys(type_of(file) or file for file in models))
        raise MobileLLMError(f"{reference.source} has no {reference.tag}. Choose one of: {_some(offered)}.")
    best = min(map(preference, matches))
    matches = [file for file in matches if preference(file) == best]
    if len(matches) > 1:
        raise MobileLLMError(
            f"{reference.source} has several such files: {_some(matches)}.\nName one, as {reference.source}:FILE."
        )
    return matches[0]


def _some(names: list[str]) -> str:
    return ", ".join(name[:100] for name in names[:30]) + (" and more" if len(names) > 30 else "")
