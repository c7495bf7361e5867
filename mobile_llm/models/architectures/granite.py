"""Granite: Llama with a scale on the embedding, the scores, each branch and the logits."""

from mobile_llm.compiler.ops import Add
from mobile_llm.graph import Graph, Op
from mobile_llm.models.layers import Layer, attention, embed, feed_forward, norm, output
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source, feed: Layer = feed_forward) -> Graph:
    # Granite's converter clears this flag for a model without positions.
    rope = read_rope(model, neox=False) if model.get("rope.scaling.finetuned", bool, True) else None
    score_scale = model.number("attention.scale", 0.0)
    branch_scale = model.number("residual_scale", 0.0) or 1.0
    x: Op
    x = embedding = embed(model, model.number("embedding_scale", 0.0) or 1.0)
    for block in model.blocks:
        x = Add(x, attention(block, norm(block, "attn_norm", x), rope, scale=score_scale), branch_scale)
        x = Add(x, feed(block, norm(block, "ffn_norm", x)), branch_scale)
    return output(model, embedding, norm(model, "output_norm", x), scale=1 / model.number("logit_scale", least=1e-6))
