"""The layers that embedding models share."""

from collections.abc import Callable
from typing import Any

from mobile_llm.compiler.ops import Add, EncoderAttention, LayerNorm, Positions, Rope
from mobile_llm.graph import Floats, Op
from mobile_llm.models.layers import embed, linear, project_qkv, qkv_rows
from mobile_llm.models.source import Block, Source, Tensors


def layer_norm(owner: Tensors, name: str, x: Op) -> LayerNorm:
    return LayerNorm(x, owner.floats(f"{name}.weight", x.width), owner.eps, owner.floats(f"{name}.bias", x.width))


def attention(block: Block, x: Op, rope: Rope | None, **fields: Any) -> Op:
    """Projections, attention within each text, and the output projection. `fields` are EncoderAttention's."""
    rows = qkv_rows(block)
    q, k, v = project_qkv(block, x, rows).split(*rows.values())
    heads = EncoderAttention(q, k, v, block.head_size, block.head_size**-0.5, rope, **fields)
    return linear(block, heads, {"attn_output": x.width})


def post_norm_encoder(
    model: Source, positions: Floats, rope: Rope | None, feed_forward: Callable[[Block, Op], Op]
) -> Op:
    """BERT's stack of layers. Every token is of the first type, whose embedding is added to those of the positions."""
    if model.has("token_types.weight"):
        types = model.tensor("token_types.weight", None, model.width)
        positions = positions + model.floats("token_types.weight", *types.shape)[0]
    x = layer_norm(model, "token_embd_norm", Add(embed(model), Positions(positions)))
    for block in model.blocks:
        x = layer_norm(block, "attn_output_norm", Add(x, attention(block, x, rope)))
        x = layer_norm(block, "layer_output_norm", Add(x, feed_forward(block, x)))
    return x
