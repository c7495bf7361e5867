"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from mobile_llm.graph import Graph
from mobile_llm.models.layers import attention, decoder
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    rope = read_rope(model, neox=True)
    return decoder(model, lambda block, x: attention(block, x, rope))
