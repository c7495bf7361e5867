"""Qwen3-Embedding: Qwen3 without its head. A text is read whole, so it needs no KV cache."""

from mobile_llm.compiler.ops import Add
from mobile_llm.graph import Op
from mobile_llm.models.embedders.layers import attention
from mobile_llm.models.layers import embed, feed_forward, norm, qk_norms
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Op:
    rope, causal = read_rope(model, neox=True), model.get("attention.causal", bool, True)
    x: Op = embed(model)
    for block in model.blocks:
        x = Add(x, attention(block, norm(block, "attn_norm", x), rope, causal=causal, **qk_norms(block)))
        x = Add(x, feed_forward(block, norm(block, "ffn_norm", x)))
    return norm(model, "output_norm", x)
