"""Graphs that guess a model's next tokens: a small model, or a drafter that was trained for it.

A trained one takes a token and the hidden state of the token before it (the input "hidden"), and gives logits and a
hidden state to go on from.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import TokenType

from mobile_llm import models
from mobile_llm.compiler.ops import Head, Input
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.models import arithmetic_keys
from mobile_llm.models.drafters import gemma4_assistant, qwen35_nextn
from mobile_llm.models.layers import feed_forward, with_likely_rows
from mobile_llm.models.mixture import mixture
from mobile_llm.models.source import Source
from mobile_llm.weights.gguf_file import GGUFFile

MOST_PADDING = 512  # tokens by which the sizes of one family pad a vocabulary differently
SAME_FAMILY = "Give a smaller model of the same family as the draft model."


@dataclass(frozen=True)
class DraftModel:
    name: str
    path: Path
    graph: Graph
    relative_bytes: float  # that one of its steps reads, against one of the target's
    likely_rows: int  # of its head
    hidden_width: int  # of the target's state that it takes; 0 for a model of its own
    borrows_cache: bool  # it reads the target's, and has none

    @property
    def reads_hidden(self) -> bool:
        return self.hidden_width > 0


def has_own(file: GGUFFile) -> bool:
    """Whether a model's file has a `nextn` layer that can draft."""
    name = file.get("general.architecture", str)
    return name in qwen35_nextn.ARCHITECTURES and any(".nextn." in tensor for tensor in file.tensors)


def takes_assistant(file: GGUFFile) -> bool:
    return file.metadata.get("general.architecture") == "gemma4"


def check(file: GGUFFile) -> None:
    """By the metadata alone."""
    if file.get("general.architecture", str) != gemma4_assistant.ARCHITECTURE:
        models.architecture_of(file)


def load(file: GGUFFile, target_file: GGUFFile, target: Graph, context: int) -> DraftModel:
    """The drafter in `file`, which is the target's own if that has a `nextn` layer."""
    architecture = file.get("general.architecture", str)
    if architecture == gemma4_assistant.ARCHITECTURE:
        if not takes_assistant(target_file):
            raise MobileLLMError(f"{file.path} drafts for Gemma 4, not for {target_file.path}. {SAME_FAMILY}")
        source = Source(file, architecture, context, drafting=True)
        name, graph = "assistant", gemma4_assistant.build(source, target)
        source.check_all_used()
        arithmetic_keys.refuse_unread(source, graph)
    elif file.identity == target_file.identity and has_own(file):
        source = Source(file, architecture, context, drafting=True)
        feed = partial(mixture, source) if architecture in models.MIXTURES else feed_forward
        name, graph = "nextn layer", qwen35_nextn.build(source, target, feed)
    else:
        name, graph = file.path.stem, models.load(file, context).graph
        _check_vocabulary(file, graph, target_file, target)
    graph = replace(with_likely_rows(graph), buckets=(1, FEW_TOKENS))
    head = graph.head
    assert isinstance(head, Head)
    nbytes = sum(op.weight_bytes for op in graph.ops) - head.weight_bytes * (1 - head.likely)
    return DraftModel(
        name,
        file.path,
        graph,
        nbytes / sum(op.weight_bytes for op in target.ops),
        head.likely_rows,
        next((op.width for op in graph.ops if isinstance(op, Input)), 0),
        not any(op.writes_state for op in graph.ops),
    )


def _check_vocabulary(file: GGUFFile, graph: Graph, target_file: GGUFFile, target: Graph) -> None:
    """The sizes of a family may name their control tokens differently."""
    mismatch = f"{file.path} cannot draft for {target_file.path}"
    if abs(graph.vocabulary - target.vocabulary) > min(MOST_PADDING, target.vocabulary // 100):
        raise MobileLLMError(f"{mismatch}: it has {graph.vocabulary} tokens, not {target.vocabulary}. {SAME_FAMILY}")
    own, wanted = (each.get("tokenizer.ggml.tokens", list, []) for each in (file, target_file))
    types = target_file.get("tokenizer.ggml.token_type", np.ndarray, np.empty(0))
    special = set(np.flatnonzero(types != TokenType.NORMAL).tolist())
    for index, (token, expected) in enumerate(zip(own, wanted, strict=False)):
        if token != expected and index not in special:
            raise MobileLLMError(
                f"{mismatch}: its token {index} is {token[:40]!r}, not {expected[:40]!r}. {SAME_FAMILY}"
            )
