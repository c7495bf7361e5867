"""Qwen3.5: the picture in its own shape, with stretched positions and 2-D RoPE, then a pixel shuffle and an MLP."""

from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from mobile_llm.compiler.ops import Input
from mobile_llm.graph import Floats
from mobile_llm.images.tiles import whole, within
from mobile_llm.models import vit
from mobile_llm.weights.tensor import Tensor

ARCHITECTURES = ("qwen35", "qwen35moe")
LEAST_TOKENS = 64
MOST_TOKENS = {"low": 96, "auto": 384, "high": 1024}
ROPE_BASE = 10000.0


def build(model: vit.VisionSource) -> vit.Projector:
    merge = model.merge(2, "spatial_merge_size")
    # There is a kernel for each of two frames of a video, and a picture is both.
    patches = vit.embed_patches(model)
    second = model.tensor("v.patch_embd.weight.1", model.width, 3, model.patch, model.patch)
    both = patches.weights[0].floats() + second.floats().reshape(model.width, -1)
    patches = replace(patches, weights=(Tensor.from_array(second.name, GGMLQuantizationType.F32, both.shape, both),))
    positions, turn = vit.stretched_positions(model, corner_to_corner), vit.axial_rotation(model, ROPE_BASE)

    def inputs(rows: int, columns: int) -> dict[str, Floats]:
        return {"positions": positions(rows, columns), "rotation": turn(np.indices((rows, columns)).reshape(2, -1))}

    return vit.projector(
        model,
        encoder=vit.encoder(model, patches, Input("rotation", model.head_size)),
        inputs=inputs,
        join=vit.stacked,
        merger=vit.mlp(model, Input("merged", model.width * merge**2), "mm.0", "mm.2", "gelu_erf"),
        layout=lambda size, detail: [whole(within(size, model.patch * merge, LEAST_TOKENS, MOST_TOKENS[detail]))],
        marker="<|image_pad|>",
        frame=("<|vision_start|>", "<|vision_end|>"),
        placeholder="<|image_pad|>",
        merge=merge,
        filter="bicubic",
    )


def corner_to_corner(size: int, side: int) -> NDArray[np.float64]:
    """Bilinear, with the corners aligned."""
    return np.maximum(0, 1 - np.abs(np.linspace(0, side - 1, size)[:, None] - np.arange(side)))
