"""Llama 2 and 3, Mistral, SmolLM2. Llama 3's long-context scaling comes as the tensor rope_freqs."""

from mobile_llm.graph import Graph
from mobile_llm.models.layers import attention, decoder
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    rope = read_rope(model, neox=False)
    return decoder(model, lambda block, x: attention(block, x, rope))
