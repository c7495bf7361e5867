"""Nanbeige: Llama's layers, run several times over. Each pass has KV caches of its own."""

from mobile_llm.compiler.ops import Add
from mobile_llm.graph import Graph, Op
from mobile_llm.models.layers import attention, embed, feed_forward, norm, output
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import MAX_LAYERS, Source


def build(model: Source) -> Graph:
    rope, loops = read_rope(model, neox=False), model.count("num_loops", 1, most=MAX_LAYERS // model.layers)
    normed_between = not model.get("skip_loop_final_norm", bool, False)
    x: Op
    x = embedding = embed(model)
    for loop in range(loops):
        if loop and normed_between:
            x = norm(model, "output_norm", x)
        for block in model.blocks:
            x = Add(x, attention(block, norm(block, "attn_norm", x), rope))
            x = Add(x, feed_forward(block, norm(block, "ffn_norm", x)))
    return output(model, embedding, norm(model, "output_norm", x))
