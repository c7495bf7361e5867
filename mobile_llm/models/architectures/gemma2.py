"""Gemma 2: norms before and after each branch, a window on every other layer, capped scores and logits."""

from mobile_llm.compiler.ops import Add
from mobile_llm.graph import Graph, Op
from mobile_llm.models.layers import Layer, attention, embed, feed_forward, norm, output
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Block, Source


def build(model: Source) -> Graph:
    rope, window, sliding = read_rope(model, neox=True), model.window(4096), model.sliding(2)
    scale, softcap = score_scale(model, layers_of_27b=46), model.number("attn_logit_softcapping", 50.0)

    def attend(block: Block, x: Op) -> Op:
        return attention(block, x, rope, window=window if sliding[block.index] else None, scale=scale, softcap=softcap)

    return decoder(model, attend, model.number("final_logit_softcapping", 30.0))


def score_scale(model: Source, layers_of_27b: int) -> float:
    """Only the 27B models do not scale by the head's size. No key says so: they are known by their depth."""
    if model.layers == layers_of_27b:
        return (model.blocks[0].heads / model.width) ** 0.5
    return model.head_size**-0.5


def dense(block: Block, x: Op) -> Op:
    return feed_forward(block, norm(block, "ffn_norm", x), "gelu")


def layer(block: Block, x: Op, attend: Layer, feed: Layer = dense) -> Add:
    """The converter has already added 1 to the norms' weights."""
    x = Add(x, norm(block, "post_attention_norm", attend(block, norm(block, "attn_norm", x))))
    return Add(x, norm(block, "post_ffw_norm", feed(block, x)))


def decoder(model: Source, attend: Layer, softcap: float) -> Graph:
    x: Op
    x = embedding = embed(model, model.width**0.5)
    for block in model.blocks:
        x = layer(block, x, attend)
    return output(model, embedding, norm(model, "output_norm", x), softcap=softcap)
