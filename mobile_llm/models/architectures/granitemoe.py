"""Granite's mixtures: Granite with routed experts, and in some models a shared one."""

from functools import partial

from mobile_llm.graph import Graph
from mobile_llm.models.architectures import granite
from mobile_llm.models.mixture import mixture
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    return granite.build(model, partial(mixture, model))
