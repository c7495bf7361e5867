"""Gemma 4: the picture in its own shape through Gemma's kind of layers, with 2-D RoPE and clipped products."""

import math

import numpy as np

from mobile_llm.compiler.ops import Add, Clamp, EncoderAttention, Gate, Input, Norm
from mobile_llm.graph import Floats, Op
from mobile_llm.images.tiles import Detail, Size, Tile, whole
from mobile_llm.models import vit
from mobile_llm.models.layers import linear, norm, qk_norms
from mobile_llm.models.source import Block

ARCHITECTURES = ("gemma4",)
BUDGETS = (70, 140, 280)  # tokens; it was trained on these, and the last is its processor's default
ROPE_BASE = 100.0


def build(model: vit.VisionSource) -> vit.Projector:
    merge, width, size = model.merge(3), model.width, model.head_size
    rotation, turn = Input("rotation", size), vit.axial_rotation(model, ROPE_BASE)
    x = Add(vit.embed_patches(model), Input("positions", width))
    v_norm = np.ones(size, np.float32)
    for block in model.blocks:
        q, k, v = clipped(model, block, norm(block, "ln1", x), "attn_q", "attn_k", "attn_v", rows=width)
        heads = EncoderAttention(
            q, k, v, size, 1.0, rotation=rotation, rotation_axes=2, v_norm=v_norm, **qk_norms(block)
        )
        x = Add(x, norm(block, "attn_post_norm", clipped(model, block, heads, "attn_out", rows=width)[0]))
        hidden = block.tensor("ffn_up.weight", None, width).rows
        gate, up = clipped(model, block, norm(block, "ln2", x), "ffn_gate", "ffn_up", rows=hidden)
        x = Add(
            x, norm(block, "ffn_post_norm", clipped(model, block, Gate(up, gate, "gelu"), "ffn_down", rows=width)[0])
        )

    table = model.tensor("v.position_embd.weight", 2, None, width)  # for x, then for y
    if table.shape[1] < BUDGETS[-1] * merge:
        raise model.refusal(f"has only {table.shape[1]} positions in v.position_embd.weight")

    def inputs(rows: int, columns: int) -> dict[str, Floats]:
        positions = table.floats(0, columns) + table.floats(table.shape[1], table.shape[1] + rows)[:, None]
        rotation = turn(np.indices((rows, columns)).reshape(2, -1)[::-1])
        return {"positions": positions.reshape(-1, width), "rotation": rotation}

    bias, scale = (
        (model.floats(f"v.std_{name}", width) for name in ("bias", "scale")) if model.has("v.std_bias") else (0, 1)
    )
    merged = Norm(Input("merged", width), np.ones(width, np.float32), model.eps)
    return vit.projector(
        model,
        encoder=x,
        inputs=inputs,
        join=lambda squares: (vit.averaged(squares) * width**0.5 - bias) * scale,
        merger=linear(model, merged, {"mm.input_projection": model.rows("mm.input_projection")}),
        layout=lambda size, detail: ["<|image>", tile(size, detail, model.patch * merge), "<image|>"],
        marker="<|image|>",
        placeholder="<|image|>",
        merge=merge,
        mean=model.mean + model.std / 2,  # the model itself then maps 0..1 to -1..1
        std=model.std / 2,
        filter="bicubic",
    )


def clipped(model: vit.VisionSource, block: Block, x: Op, *names: str, rows: int) -> list[Op]:
    """x times each of the named weights, with the bounds that the file gives for its input and its output."""

    def clamp(x: Op, name: str, side: str) -> Op:
        keys = (f"{name}.{side}_{end}" for end in ("min", "max"))
        bounds = [block.tensor(key, 1).floats().item() for key in keys if block.has(key)]
        return made.setdefault((x, *bounds), Clamp(x, *bounds)) if len(bounds) == 2 else x

    made: dict[tuple[object, ...], Op] = {}
    return [clamp(model.layer_product(block, clamp(x, name, "input"), {name: rows}), name, "output") for name in names]


def tile(size: Size, detail: Detail, unit: int) -> Tile:
    """As large as the budget allows. Under "auto", that is the least budget that does not shrink the picture."""
    area = size[0] * size[1]
    enough = next((budget for budget in BUDGETS if budget * unit**2 >= area), BUDGETS[-1])
    budget = {"low": BUDGETS[0], "auto": enough, "high": BUDGETS[-1]}[detail]
    across, down = (math.floor(math.sqrt(budget * unit**2 / area) * side / unit) for side in size)
    if not (across and down):
        across, down = (min(max(1, side // min(size)), budget) for side in size)
    return whole((across * unit, down * unit))
