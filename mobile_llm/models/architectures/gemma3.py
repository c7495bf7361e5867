"""Gemma 3: Gemma 2 with normed heads in place of capped scores, and a window on five layers in six."""

from dataclasses import replace

from mobile_llm.graph import Graph, Op
from mobile_llm.models.architectures.gemma2 import decoder, score_scale
from mobile_llm.models.layers import attention, qk_norms
from mobile_llm.models.rope import local_rope, read_rope
from mobile_llm.models.source import Block, Source

PICTURE_TOKENS = 256


def build(model: Source) -> Graph:
    far, near = read_rope(model, neox=True), local_rope(model, model.head_size)
    sliding = model.sliding(6 if model.get("attention.sliding_window", int, 0) else 1)
    scale = score_scale(model, layers_of_27b=62)

    def attend(block: Block, x: Op) -> Op:
        rope, window = (near, model.window()) if sliding[block.index] else (far, None)
        return attention(
            block, x, rope, window=window, scale=scale, bidirectional_pictures=model.pictures, **qk_norms(block)
        )

    graph = decoder(model, attend, model.number("final_logit_softcapping", 0.0))
    return replace(graph, least_chunk=PICTURE_TOKENS * model.pictures)
