"""Spark-X2.5: sliding windows with a rope of their own, a gate for each head, and a GELU feed-forward."""

from functools import partial

from mobile_llm.graph import Graph, Op
from mobile_llm.models.layers import decoder, feed_forward, head_gated_attention
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Block, Source


def build(model: Source) -> Graph:
    far, near = read_rope(model, neox=True), read_rope(model, neox=True, suffix="_swa")
    sliding = model.per_layer("attention.sliding_window_pattern")

    def attend(block: Block, x: Op) -> Op:
        rope, window = (near, model.window()) if sliding[block.index] else (far, None)
        return head_gated_attention(block, x, rope, window)

    return decoder(model, attend, partial(feed_forward, activation="gelu"))
