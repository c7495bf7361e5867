"""Gemma 4's assistant: a few narrow layers without keys or values, which attend to the target's last two caches."""

from dataclasses import replace

from mobile_llm.compiler.ops import Attention, Head, Input
from mobile_llm.graph import Graph, Op
from mobile_llm.models.architectures.gemma2 import layer
from mobile_llm.models.drafters.joining import embedding_of, project_joined
from mobile_llm.models.layers import linear, norm
from mobile_llm.models.rope import local_rope, read_rope
from mobile_llm.models.source import Block, Source

ARCHITECTURE = "gemma4-assistant"
ITS_OWN = "Give the assistant that was published for this size of Gemma 4."


def build(model: Source, target: Graph) -> Graph:
    embedding = embedding_of(target)
    if (width := model.count("embedding_length_out")) != embedding.width:
        raise model.refusal(f"drafts for a model of width {width}, not {embedding.width}", ITS_OWN)
    model.count("attention.shared_kv_layers", 0, least=0)  # all are
    model.skip("masked_embd_")  # clusters of the head's rows; the likely rows serve the same end
    sliding = model.per_layer("attention.sliding_window_pattern")
    near_size = model.head_length("_swa", model.head_size)
    # With axes, a query can be turned by another position than the one whose keys it sees.
    far, near = (
        replace(rope, axes=(0,) * len(rope.frequencies))
        for rope in (read_rope(model, neox=True), local_rope(model, near_size))
    )
    caches = [op.cache for op in target.ops if isinstance(op, Attention)]
    latest = {cache.window is not None: cache for cache in caches}

    def attend(block: Block, x: Op) -> Op:
        slides = bool(sliding[block.index])
        cache, size = latest.get(slides), near_size if slides else model.head_size
        if cache is None or cache.head_size != size or not block.heads or block.heads % cache.kv_heads:
            raise model.refusal(f"has heads in layer {block.index} that do not fit the model's cache", ITS_OWN)
        q, q_norm = linear(block, x, {"attn_q": block.heads * size}), block.floats("attn_q_norm.weight", size)
        heads = Attention(q, None, None, cache, 1.0, near if slides else far, q_norm, eps=block.eps)
        return linear(block, heads, {"attn_output": model.width})

    x = project_joined(model, "nextn.pre_projection", model.width, embedding, Input("hidden", width))
    for block in model.blocks:
        x = replace(layer(block, x, attend), scale=block.floats("layer_output_scale.weight", 1).item())
    normed = norm(model, "output_norm", x)
    head = Head(normed, model.tensor("token_embd.weight", target.vocabulary, model.width))
    return Graph({"hidden": linear(model, normed, {"nextn.post_projection": width}), "logits": head})
