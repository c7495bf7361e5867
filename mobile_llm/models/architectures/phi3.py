"""Phi-3, Phi-3.5 and Phi-4: Llama with stacked weights, LongRoPE, and in the 4k models a window on every layer."""

from mobile_llm.graph import Graph
from mobile_llm.models.layers import attention, decoder
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    rope, window = read_rope(model, neox=True), model.window()
    return decoder(model, lambda block, x: attention(block, x, rope, window=window))
