"""Qwen3.5's layer for multi-token prediction: one more layer of gated attention, then the model's own head."""

from dataclasses import replace

from mobile_llm.compiler.ops import Add, Embed, Head, Input
from mobile_llm.graph import Graph
from mobile_llm.models.architectures.qwen35 import gated_attention
from mobile_llm.models.drafters.joining import embedding_of, project_joined
from mobile_llm.models.layers import Layer, norm
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source

ARCHITECTURES = ("qwen35", "qwen35moe")


def build(model: Source, target: Graph, feed: Layer) -> Graph:
    if (count := model.count("nextn_predict_layers")) > 1:
        raise model.absurd("nextn_predict_layers", count, "1")
    block, embedding, head = model.blocks[-1], embedding_of(target), target.head
    assert isinstance(head, Head)
    if block.has("nextn.embed_tokens.weight"):
        embedding = Embed(block.tensor("nextn.embed_tokens.weight", *embedding.table.shape))
    if block.has("nextn.shared_head_head.weight"):
        head = replace(head, weight=block.tensor("nextn.shared_head_head.weight", *head.weight.shape))
        embedding = replace(embedding, on_device=False)

    inputs = norm(block, "nextn.enorm", embedding), norm(block, "nextn.hnorm", Input("hidden", model.width))
    x = project_joined(block, "nextn.eh_proj", model.width, *inputs)
    x = Add(x, gated_attention(block, norm(block, "attn_norm", x), read_rope(model, neox=True)))
    x = Add(x, feed(block, norm(block, "post_attention_norm", x)))
    own_norm = block.has("nextn.shared_head_norm.weight")
    hidden = norm(block, "nextn.shared_head_norm", x) if own_norm else norm(model, "output_norm", x)
    return Graph({"hidden": hidden, "logits": replace(head, x=hidden)})
