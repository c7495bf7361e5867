"""Qwen3.5: three layers of the gated delta rule to each layer of gated attention."""

from dataclasses import replace

import numpy as np

from mobile_llm.compiler.ops import Attention, Cache, Conv, DeltaRule, Gate, Matmul, Rope
from mobile_llm.graph import Graph, Op
from mobile_llm.models.layers import (
    Layer,
    decoder,
    feed_forward,
    fused_or_apart,
    linear,
    norm,
    project_qkv,
    qk_norms,
    qkv_rows,
    with_likely_rows,
)
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import MAX_HEAD_SIZE, MAX_TAPS, Block, Source


def build(model: Source, feed: Layer = feed_forward) -> Graph:
    rope = with_axes(model, read_rope(model, neox=True))
    recurrent = model.all_but_every(model.count("full_attention_interval", 4))
    is_recurrent = model.per_layer("attention.recurrent_layers", recurrent)

    def mix(block: Block, x: Op) -> Op:
        return delta_net(model, block, x) if is_recurrent[block.index] else gated_attention(block, x, rope)

    graph = decoder(model, mix, feed, ffn_norm="post_attention_norm")
    return with_likely_rows(graph) if model.nextn else graph  # so that its drafter can share the head's allocations


def with_axes(model: Source, rope: Rope) -> Rope:
    """In a picture, the pairs take turns to follow time, the row and the column. In text all three are the same."""
    if not model.pictures:
        return rope
    sections = model.get("rope.dimension_sections", np.ndarray)
    if len(sections) < 3:
        raise model.absurd("rope.dimension_sections", sections, "three counts or more")
    pairs = range(len(rope.frequencies))
    return replace(rope, axes=tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs))


def gated_attention(block: Block, x: Op, rope: Rope) -> Op:
    rows, size = qkv_rows(block), block.head_size
    width, kv_width = rows["attn_q"], rows["attn_k"]
    stored = project_qkv(block, x, rows | {"attn_q": 2 * width})
    # The file has each head's gate right after its query. Put all the queries first, then all the gates.
    order = np.arange(stored.width)
    order[: 2 * width] = np.arange(2 * width).reshape(block.heads, 2, size).transpose(1, 0, 2).reshape(-1)
    first, *others = stored.weights
    projected = Matmul(
        x, (first.take(order[: first.rows]), *others), None if stored.bias is None else stored.bias[order]
    )
    q, gate, k, v = projected.split(width, width, kv_width, kv_width)
    heads = Attention(q, k, v, Cache(block.kv_heads, size), size**-0.5, rope, **qk_norms(block))
    return linear(block, Gate(heads, gate, "sigmoid"), {"attn_output": x.width})


def delta_net(model: Source, block: Block, x: Op) -> Op:
    """The converter has ordered the value heads so that head h belongs to key head h % key_heads."""
    key_heads, heads = model.count("ssm.group_count"), model.count("ssm.time_step_rank")
    keys = key_heads * model.count("ssm.state_size", most=MAX_HEAD_SIZE)
    values = model.count("ssm.inner_size", most=heads * MAX_HEAD_SIZE)
    if heads % key_heads or values % heads:
        raise model.absurd("ssm.time_step_rank", heads, f"a multiple of {key_heads} that divides {values}")
    channels, taps = 2 * keys + values, model.count("ssm.conv_kernel", least=2, most=MAX_TAPS)

    rows = fused_or_apart(block, "attn_qkv_gate", {"attn_qkv": channels, "attn_gate": values})
    rows |= fused_or_apart(block, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    qkv, gate, beta, alpha = linear(block, x, rows).split(channels, values, heads, heads)
    q, k, v = Conv(qkv, block.floats("ssm_conv1d.weight", channels, taps), "silu").split(keys, keys, values)
    a, dt_bias = block.floats("ssm_a", heads), block.floats("ssm_dt.bias", heads)
    recalled = DeltaRule(q, k, v, alpha, beta, a, dt_bias, key_heads, block.eps)
    return linear(block, Gate(norm(block, "ssm_norm", recalled, values // heads), gate, "silu"), {"ssm_out": x.width})
