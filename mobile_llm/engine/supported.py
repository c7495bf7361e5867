"""Refusing a model by its metadata alone: before its weights are loaded, or even downloaded."""

import os
from pathlib import Path

from mobile_llm import models
from mobile_llm.text.pre_tokenizer import pre_tokenizer_named
from mobile_llm.weights import store
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.stored_model import Progress


def check(file: GGUFFile) -> None:
    """A file with no tokenizer passes, since it can still be given ids."""
    models.architecture_of(file)
    if file.get("tokenizer.ggml.model", str, "") == "gpt2" and "tokenizer.ggml.pre" in file.metadata:
        pre_tokenizer_named(file.get("tokenizer.ggml.pre", str))


def fetch(model: str | os.PathLike[str], progress: Progress) -> Path:
    """The model's file. A download is given up as soon as it shows a model that could not run."""
    return store.resolve(model, progress, check)
