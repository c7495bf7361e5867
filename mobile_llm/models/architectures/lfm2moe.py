"""LFM2's mixtures: a few dense layers, then experts that a sigmoid and a bias choose."""

from functools import partial

from mobile_llm.graph import Graph
from mobile_llm.models.architectures import lfm2
from mobile_llm.models.mixture import mixture
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    return lfm2.build(model, partial(mixture, model))
