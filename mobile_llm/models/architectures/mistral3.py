"""Ministral 3: Llama with YaRN, and queries that grow each time that the original context is passed."""

from mobile_llm.graph import Graph
from mobile_llm.models.layers import attention, decoder
from mobile_llm.models.rope import original_context, read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Graph:
    rope = read_rope(model, neox=False)
    temperature, period = model.number("attention.temperature_scale", 0.0), original_context(model)
    return decoder(
        model, lambda block, x: attention(block, x, rope, temperature=temperature, temperature_period=period)
    )
