"""Refusing a model by its metadata alone: before its weights are loaded, or even downloaded."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mobile_llm import models
from mobile_llm.engine import options
from mobile_llm.engine.options import SWITCH, Rule, one_of, whole
from mobile_llm.models import embedders
from mobile_llm.text.pre_tokenizer import pre_tokenizer_named
from mobile_llm.weights import store
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.stored_model import Progress


def check(file: GGUFFile) -> None:
    """A file with no tokenizer passes, since it can still be given ids."""
    models.architecture_of(file)
    if file.get("tokenizer.ggml.model", str, "") == "gpt2" and "tokenizer.ggml.pre" in file.metadata:
        pre_tokenizer_named(file.get("tokenizer.ggml.pre", str))


def check_any(file: GGUFFile) -> None:
    """A language model, or an embedding model."""
    if embedders.is_embedder(file):
        embedders.architecture_of(file)
    else:
        check(file)


def fetch(model: str | os.PathLike[str], progress: Progress, check: Callable[[GGUFFile], Any] = check) -> Path:
    """The model's file. A download is given up as soon as it shows a model that could not run."""
    return store.resolve(model, progress, check)


def check_settings(device: Any, kernels: Any, context: Any, ignore_memory: Any, notify: Any, progress: Any) -> None:
    """The keywords that LLM and Embedder share."""
    options.check("device", device, one_of("auto", "gpu", "cpu", "numpy"))
    options.check("kernels", kernels, one_of("adreno", "mali", "generic", "baseline", "cpu"), optional=True)
    options.check("context", context, Rule("a whole number, 1 or more", whole(1)), optional=True)
    options.check("ignore_memory", ignore_memory, SWITCH)
    options.check("notify", notify, Rule("a function", callable), optional=True)
    options.check("progress", progress, Rule("a function", callable), optional=True)
