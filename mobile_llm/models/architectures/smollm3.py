"""SmolLM3: Llama with no positions in every fourth layer."""

from mobile_llm.graph import Graph
from mobile_llm.models.layers import attention, decoder
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    rope = read_rope(model, neox=False)
    turned = model.per_layer("attention.rope_pattern", model.all_but_every(4))
    return decoder(model, lambda block, x: attention(block, x, rope if turned[block.index] else None))
