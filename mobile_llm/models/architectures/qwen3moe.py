"""Qwen3's mixtures: Qwen3 with routed experts."""

from functools import partial

from mobile_llm.graph import Graph
from mobile_llm.models.layers import attention, decoder, qk_norms
from mobile_llm.models.mixture import mixture
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    rope = read_rope(model, neox=True)
    return decoder(model, lambda block, x: attention(block, x, rope, **qk_norms(block)), partial(mixture, model))
