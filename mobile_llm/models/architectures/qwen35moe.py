"""Qwen3.5's and Qwen3.6's mixtures: routed experts, and a shared one behind a gate."""

from functools import partial

from mobile_llm.graph import Graph
from mobile_llm.models.architectures import qwen35
from mobile_llm.models.mixture import mixture
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    return qwen35.build(model, partial(mixture, model))
