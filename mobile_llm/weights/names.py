"""What a model's name means, and which of a repository's files it picks."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, quote, unquote

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import catalogue
from mobile_llm.weights.split import part_names

REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(?:@\w[\w.%+~-]{0,200})?", re.ASCII)
LINK = re.compile(
    r"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co)/(?P<repo>[^/]+/[^/:?#]+)"
    r"(?::(?P<tag>[^?#]+)|/(?P<view>blob|resolve|raw|tree)/(?P<revision>refs/pr/\d+|[^/?#]+)(?:/(?P<path>[^?#]*))?|/)?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?"
)
# Unsloth's dynamic mixes, and weights that were distilled or trained for their quantisation.
QUALIFIER = re.compile(r"(?:UD|QAD|QAT)-")
TYPE = re.compile(
    rf"(?<![A-Z0-9])(?:(?:{QUALIFIER.pattern})?[IT]?Q\d(?:_[A-Z0-9]{{1,3}})*|BF16|FP?16|FP?32|MXFP4)(?![A-Z0-9])"
)
# GGUF files that are not language models: vision projectors, importance matrices and trained drafters.
COMPANION = re.compile(r"mmproj|imatrix(?:_\w+)?\.gguf$|(?:^|/)(?:mtp|eagle3|dflash2?|dspark)[-_./]", re.IGNORECASE)
# Elsewhere in a name these words may be a model's own, so such a file only comes after the others.
MAYBE_COMPANION = re.compile(r"(?<![a-z0-9])(?:mtp|eagle3|dflash2?|dspark|draft|lora|vocab)(?![a-z0-9])", re.IGNORECASE)
PREFERRED_TYPES = ("Q4_0", "Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32")
PREFERRED_BITS = "4568321"  # then the float types
WITHDRAWN_TYPES = ("Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8")  # GGUF no longer has them


@dataclass(frozen=True)
class Reference:
    source: str  # "owner/repo", "owner/repo@revision" with the revision as in a URL, or the absolute path of a folder
    tag: str = ""  # a type, the name of a file, or a subfolder with its last slash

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
        if not wanted or wanted.endswith("/"):
            return file.upper().startswith(wanted)
        return _one_spelling(wanted) == type_of(file) or wanted in (file.upper(), PurePosixPath(file).name.upper())

    def among(self, files: Collection[str]) -> list[str]:
        """Those that the tag means: a whole path goes before a name, and a plain type before a qualified one."""
        return (
            [file for file in files if file == self.tag]
            or [file for file in files if self.picks(file)]
            or [file for file in files if plain_type_of(file) == self.tag.upper()]
        )


def parse(model: str) -> Reference | Path:
    """A path stands for itself, and need not exist."""
    if "\0" in model:
        raise unknown(model)
    if link := LINK.fullmatch(model):
        model = _spelled_out(link)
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


def _spelled_out(link: re.Match[str]) -> str:
    """As OWNER/REPO@REVISION:TAG."""
    revision, path = quote(unquote(link["revision"] or "main"), safe=""), unquote(link["path"] or "").strip("/")
    shown = parse_qs((link["query"] or "").replace("+", "%2B")).get("show_file_info", [""])[0]
    tag = link["tag"] or shown or (f"{path}/" if path and link["view"] == "tree" else path)
    return f"{link['repo']}{'' if revision == 'main' else f'@{revision}'}:{tag}"


def unknown(model: str) -> MobileLLMError:
    import difflib

    close = difflib.get_close_matches(model[:100].lower(), [entry.name for entry in catalogue.entries()], n=1)
    return MobileLLMError(
        f"There is no model or file named {model[:100]!r}." + (f" Did you mean {close[0]}?" if close else "") + "\n"
        "Give a short name from `mobile-llm list --catalogue`, a .gguf file, or OWNER/REPO:TYPE."
    )


def type_of(file: str) -> str:
    """The quantisation that a file's name claims, or ""."""
    return _one_spelling(["", *TYPE.findall(file.upper())][-1])


def plain_type_of(file: str) -> str:
    return QUALIFIER.sub("", type_of(file))


def _one_spelling(type: str) -> str:
    return type.replace("FP16", "F16").replace("FP32", "F32")


def preference(file: str) -> tuple[int, int, int, str]:
    """Lower is better. Only files of one type can tie."""
    type = plain_type_of(file)
    bits = re.search(r"(?:Q|MXFP)(\d)", type)
    if not type or type in WITHDRAWN_TYPES:
        width = len(PREFERRED_BITS) + 1
    else:
        width = PREFERRED_BITS.index(bits[1]) if bits and bits[1] in PREFERRED_BITS else len(PREFERRED_BITS)
    listed = PREFERRED_TYPES.index(type) if type in PREFERRED_TYPES else len(PREFERRED_TYPES)
    return width, listed, len(type_of(file)) - len(type), type_of(file)


def best(files: Collection[str]) -> list[str]:
    """One, unless several are equally good."""
    files = [file for file in files if not MAYBE_COMPANION.search(file)] or files
    first = min(map(preference, files), default=None)
    return [file for file in files if preference(file) == first]


def gguf_models(files: Iterable[str]) -> list[str]:
    """One file, or first part, for each language model among these."""
    found = (file for file in files if file.lower().endswith(".gguf") and not COMPANION.search(file))
    return sorted({next(part_names(file)) for file in found})


def meant(reference: Reference, models: list[str]) -> list[str]:
    entry = reference.entry
    if entry and entry.file in models and reference.picks(entry.file):
        return [entry.file]
    if TYPE.fullmatch(reference.tag.upper()):  # a drafter of that type is no answer where the model lacks it
        models = [file for file in models if not MAYBE_COMPANION.search(file)] or models
    return best(reference.among(models))


def choose(reference: Reference, models: list[str]) -> str:
    """The one of `gguf_models` that is meant."""
    matches = meant(reference, models)
    if not matches:
        offered = list(dict.fromkeys(type_of(file) or file for file in models))
        raise MobileLLMError(f"{reference.source} has no {reference.tag}. Choose one of: {_some(offered)}.")
    if len(matches) > 1:
        raise MobileLLMError(
            f"{reference.source} has several such files: {_some(matches)}.\nName one, as {reference.source}:FILE."
        )
    return matches[0]


def shortest(reference: Reference, file: str, models: list[str]) -> Reference:
    """What to store `file` as: its type, as it was asked for, if that picks no other."""
    types = [type_of(file)] if QUALIFIER.match(reference.tag.upper()) else [plain_type_of(file), type_of(file)]
    by_type = (Reference(reference.source, type) for type in types if type)
    return next((each for each in by_type if meant(each, models) == [file]), Reference(reference.source, file))


def _some(names: list[str]) -> str:
    return ", ".join(name[:100] for name in names[:30]) + (" and more" if len(names) > 30 else "")
