"""Gemma 4: Gemma 3 with wider heads in the full layers, shared KV caches, and an embedding for each layer."""

from dataclasses import replace
from functools import partial

import numpy as np

from mobile_llm.compiler.ops import Add, Attention, Cache, Embed, Gate, Norm
from mobile_llm.graph import Graph, Op, Slice
from mobile_llm.models.architectures.gemma2 import dense, layer
from mobile_llm.models.layers import embed, linear, norm, output, project_qkv, qk_norms, qkv_rows
from mobile_llm.models.mixture import expert_count, routed
from mobile_llm.models.rope import local_rope, read_rope
from mobile_llm.models.source import Block, Source

PICTURE_TOKENS = 320  # room for 280
CAUSAL_WIDTHS = (1536, 2560)  # E2B and E4B read a picture as they read text; the file has no key that says so


def build(model: Source) -> Graph:
    sliding = model.per_layer("attention.sliding_window_pattern")
    near_size = model.head_length("_swa", model.head_size)
    far, near = read_rope(model, neox=True), local_rope(model, near_size)
    first_shared = model.layers - model.count("attention.shared_kv_layers", 0, least=0, most=model.layers - 1)
    caches: dict[int, Cache] = {}  # the latest of each kind: sliding or not
    both_ways = model.pictures and model.width not in CAUSAL_WIDTHS

    def attend(block: Block, x: Op) -> Op:
        slides = sliding[block.index]
        rope, window, block.head_size = (near, model.window(), near_size) if slides else (far, None, model.head_size)
        rows = qkv_rows(block)
        if block.index < first_shared:
            caches[slides] = cache = Cache(block.kv_heads, block.head_size, window)
            if not block.has("attn_v.weight") and not block.has("attn_qkv.weight"):
                del rows["attn_v"]  # the keys' projection gives the values too
            q, *kv = project_qkv(block, x, rows).split(*rows.values())
            v_norm = np.ones(block.head_size, np.float32)
            heads = Attention(q, kv[0], kv[-1], cache, 1.0, rope, v_norm=v_norm, **qk_norms(block))
        else:
            if slides not in caches or caches[slides].kv_heads != block.kv_heads:
                raise model.refusal(f"has no earlier layer whose keys and values layer {block.index} could share")
            q_norm = block.floats("attn_q_norm.weight", block.head_size)
            heads = Attention(query(block, x), None, None, caches[slides], 1.0, rope, q_norm, eps=block.eps)
        heads = replace(heads, bidirectional_pictures=both_ways and bool(slides))
        return linear(block, heads, {"attn_output": model.width})

    x: Op
    x = embedding = embed(model, model.width**0.5)
    inputs = layer_inputs(model, embedding)
    for block in model.blocks:
        result = layer(block, x, attend, partial(with_experts, model) if block.has("ffn_gate_inp.weight") else dense)
        if inputs:
            own = inputs[block.index]
            gated = Gate(own, linear(block, result, {"inp_gate": own.width}), "gelu")
            result = Add(result, norm(block, "post_norm", linear(block, gated, {"proj": model.width})))
        if block.has("layer_output_scale.weight"):
            result = replace(result, scale=block.floats("layer_output_scale.weight", 1).item())
        x = result
    graph = output(
        model, embedding, norm(model, "output_norm", x), softcap=model.number("final_logit_softcapping", 0.0)
    )
    return replace(graph, least_chunk=PICTURE_TOKENS * both_ways)


def with_experts(model: Source, block: Block, x: Op) -> Op:
    """Experts beside the dense feed-forward. They and their router each have their own norm of the stream."""
    scaled = Norm(x, block.floats("ffn_gate_inp.scale", x.width) * np.float32(x.width**-0.5), block.eps)
    logits = linear(block, scaled, {"ffn_gate_inp": expert_count(model)})
    experts = routed(model, block, norm(block, "pre_ffw_norm_2", x), logits, "gelu")
    return Add(norm(block, "post_ffw_norm_1", dense(block, x)), norm(block, "post_ffw_norm_2", experts))


def query(block: Block, x: Op) -> Op:
    """For a layer that shares a cache. Many files still carry its weights for keys and values."""
    block.skip("attn_k.", "attn_v.", "attn_k_norm.")
    rows = qkv_rows(block)
    if block.has("attn_qkv.weight"):
        return Slice(project_qkv(block, x, rows), 0, rows["attn_q"])
    return linear(block, x, {"attn_q": rows["attn_q"]})


def layer_inputs(model: Source, embedding: Embed) -> list[Slice]:
    """For each layer, a mix of the token's row in a second table and a projection of its embedding."""
    size = model.count("embedding_length_per_layer_input", 0, least=0)
    if not size:
        return []
    width = size * model.layers
    looked_up = Embed(
        model.tensor("per_layer_token_embd.weight", embedding.table.rows, width), size**0.5, replaceable=False
    )
    projected = replace(linear(model, embedding, {"per_layer_model_proj": width}), scale=model.width**-0.5)
    mixed = Add(looked_up, norm(model, "per_layer_proj_norm", projected, size), scale=0.5**0.5)
    return mixed.split(*[size] * model.layers)
