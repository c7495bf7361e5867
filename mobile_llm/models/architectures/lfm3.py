"""LFM3: LFM2 with sliding windows, a gate for each head, and in some models a norm after each branch."""

from mobile_llm.compiler.ops import Add
from mobile_llm.graph import Graph, Op
from mobile_llm.models.architectures.lfm2 import short_convolution
from mobile_llm.models.layers import embed, feed_forward, head_gated_attention, norm, output, qk_norms
from mobile_llm.models.rope import local_rope, read_rope
from mobile_llm.models.source import Block, Source


def build(model: Source) -> Graph:
    far, near = read_rope(model, neox=True), local_rope(model, model.head_size)
    sliding = model.per_layer("attention.sliding_window_pattern")

    def mix(block: Block, x: Op) -> Op:
        if not block.kv_heads:
            return short_convolution(model, block, x)
        rope, window = (near, model.window()) if sliding[block.index] else (far, None)
        return head_gated_attention(block, x, rope, window, **qk_norms(block))

    x: Op
    x = embedding = embed(model)
    for block in model.blocks:
        sandwich = block.has("post_attention_norm.weight")
        branch = mix(block, norm(block, "attn_norm", x))
        x = Add(x, norm(block, "post_attention_norm", branch) if sandwich else branch)
        branch = feed_forward(block, norm(block, "ffn_norm", x))
        x = Add(x, norm(block, "post_ffw_norm", branch) if sandwich else branch)
    return output(model, embedding, norm(model, "output_norm", x))
