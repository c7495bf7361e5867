"""The layers that architectures share. Names are GGUF's, without `.weight` or `.bias`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mobile_llm.compiler.ops import (
    Activation,
    Add,
    Attention,
    Cache,
    Embed,
    Gate,
    GatedMatmul,
    Head,
    Matmul,
    Norm,
    Rope,
    with_head,
)
from mobile_llm.graph import Floats, Graph, Op
from mobile_llm.models.source import Block, Source, Tensors

Layer = Callable[[Block, Op], Op]
LIKELY_ROWS = 32768  # or half of a small vocabulary


def embed(model: Source, scale: float = 1.0) -> Embed:
    return Embed(model.tensor("token_embd.weight", None, model.width), scale)


def norm(owner: Tensors, name: str, x: Op, size: int | None = None) -> Norm:
    return Norm(x, owner.floats(f"{name}.weight", size or x.width), owner.eps)


def biases(owner: Tensors, rows: dict[str, int]) -> Floats | None:
    """Those of the named weights, side by side, with zeros for any that has none."""
    if not any(owner.has(f"{name}.bias") for name in rows):
        return None
    return np.concatenate(
        [
            owner.floats(f"{name}.bias", count) if owner.has(f"{name}.bias") else np.zeros(count, np.float32)
            for name, count in rows.items()
        ]
    )


def linear(owner: Tensors, x: Op, rows: dict[str, int]) -> Matmul:
    """One product with all the named weights, given the number of rows of each."""
    weights = tuple(owner.tensor(f"{name}.weight", count, x.width) for name, count in rows.items())
    return Matmul(x, weights, biases(owner, rows))


def fused_or_apart(block: Block, fused: str, rows: dict[str, int]) -> dict[str, int]:
    """The weights as this file has them: converters may stack several into one."""
    return {fused: sum(rows.values())} if block.has(f"{fused}.weight") else rows


def qkv_rows(block: Block) -> dict[str, int]:
    if not block.heads or not block.kv_heads or block.heads % block.kv_heads:
        raise block.refusal(
            f"has {block.heads} heads in layer {block.index}, which cannot share {block.kv_heads} KV heads"
        )
    kv = block.kv_heads * block.head_size
    return {"attn_q": block.heads * block.head_size, "attn_k": kv, "attn_v": kv}


def project_qkv(block: Block, x: Op, rows: dict[str, int]) -> Matmul:
    projected = linear(block, x, fused_or_apart(block, "attn_qkv", rows))
    return projected if projected.bias is not None else Matmul(x, projected.weights, biases(block, rows))


def qk_norms(block: Block) -> dict[str, Any]:
    """The fields of an Attention that norms each head of its queries and keys."""
    q_norm, k_norm = (block.floats(f"attn_{name}_norm.weight", block.head_size) for name in "qk")
    return {"q_norm": q_norm, "k_norm": k_norm, "eps": block.eps}


def attention(
    block: Block, x: Op, rope: Rope | None, *, window: int | None = None, scale: float = 0.0, **fields: Any
) -> Op:
    """Projections, attention and the output projection. `fields` are Attention's; the usual scale stands for 0."""
    rows = qkv_rows(block)
    q, k, v = project_qkv(block, x, rows).split(*rows.values())
    cache = Cache(block.kv_heads, block.head_size, window)
    heads = Attention(q, k, v, cache, scale or block.head_size**-0.5, rope, **fields)
    return linear(block, heads, {"attn_output": x.width})


def head_gated_attention(block: Block, x: Op, rope: Rope, window: int | None, **fields: Any) -> Op:
    """Attention with a sigmoid gate for each head, which is projected together with the queries."""
    rows, gates = qkv_rows(block), {"attn_gate": block.heads}
    weights = *project_qkv(block, x, rows).weights, *linear(block, x, gates).weights
    stacked = fused_or_apart(block, "attn_qkv", rows) if block.has("attn_qkv.bias") else rows
    q, k, v, gate = Matmul(x, weights, biases(block, stacked | gates)).split(*rows.values(), block.heads)
    heads = Attention(q, k, v, Cache(block.kv_heads, block.head_size, window), block.head_size**-0.5, rope, **fields)
    return linear(block, Gate(heads, gate, "sigmoid"), {"attn_output": x.width})


def feed_forward(block: Block, x: Op, activation: Activation = "silu") -> Op:
    hidden = block.hidden
    stacked = block.tensor("ffn_up.weight", None, x.width).rows == 2 * hidden and not block.has("ffn_gate.weight")
    both = linear(block, x, {"ffn_up": 2 * hidden} if stacked else {"ffn_gate": hidden, "ffn_up": hidden})
    gated: Op
    if both.bias is not None:
        gate, up = both.split(hidden, hidden)
        gated = Gate(up, gate, activation)
    elif stacked:
        gated = GatedMatmul(
            x, both.weights[0].take(slice(hidden)), both.weights[0].take(slice(hidden, None)), activation
        )
    else:
        gated = GatedMatmul(x, both.weights[0], both.weights[1], activation)
    return linear(block, gated, {"ffn_down": x.width})


def output(model: Source, embedding: Embed, hidden: Op, *, scale: float = 1.0, softcap: float = 0.0) -> Graph:
    """The head is the embedding's table unless the file has one of its own."""
    head = model.tensor("output.weight", *embedding.table.shape) if model.has("output.weight") else embedding.table
    return with_head(hidden, head, scale, softcap)


def with_likely_rows(graph: Graph) -> Graph:
    """For drafting. Tokenizers number their tokens from the commonest, so the head's first rows are the likely ones."""
    head = graph.head
    assert isinstance(head, Head)
    return replace(graph, outputs={**graph.outputs, "logits": replace(head, likely=min(0.5, LIKELY_ROWS / head.width))})


def decoder(
    model: Source,
    attend: Layer,
    feed: Layer = feed_forward,
    *,
    ffn_norm: str = "ffn_norm",
    output_norm: str = "output_norm",
) -> Graph:
    """Llama's stack of layers around any attention and feed-forward."""
    x: Op
    x = embedding = embed(model)
    for block in model.blocks:
        x = Add(x, attend(block, norm(block, "attn_norm", x)))
        x = Add(x, feed(block, norm(block, ffn_norm, x)))
    return output(model, embedding, norm(model, output_norm, x))
