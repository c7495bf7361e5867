"""LFM2-VL: a small picture in its own shape, or a large one as tiles and a thumbnail, through SigLIP 2 and an MLP."""

from dataclasses import replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.ops import Input
from mobile_llm.graph import Op
from mobile_llm.images.picture import Filter
from mobile_llm.images.tiles import Detail, Size, Tile, grid, whole, within
from mobile_llm.models import vit

ARCHITECTURES = ("lfm2", "lfm2moe")
LEAST_TOKENS, MOST_TOKENS = 64, 256  # of a picture that is not split, and of a thumbnail
AUTO_TILES = 4
NORM_EPS = 1e-5


def build(model: vit.VisionSource) -> vit.Projector:
    merge, side = model.merge(2), model.count("preproc_tile_size", 512)
    model.square(side, merge)
    least, most = (model.count(f"preproc_{end}_tiles", usual, most=64) for end, usual in (("min", 2), ("max", 10)))
    unit, tolerance = model.patch * merge, model.number("preproc_max_pixels_tolerance", 2.0)
    filter = model.get("image_resize_algo", str, "bilinear")
    if filter not in get_args(Filter):
        raise model.absurd("image_resize_algo", repr(filter[:40]), " or ".join(get_args(Filter)))

    def layout(size: Size, detail: Detail) -> list[str | Tile]:
        overview = whole(within(size, unit, LEAST_TOKENS, MOST_TOKENS))
        across, down = (max(model.patch, round(each / unit) * unit) for each in size)
        tiles = {"low": 1, "auto": min(most, AUTO_TILES, -(-across * down // side**2)), "high": most}[detail]
        parts: list[str | Tile] = []
        if tiles >= max(2, least) and across * down > MOST_TOKENS * unit**2 * tolerance:
            for row, own in enumerate(grid(side, tiled_size(size, side, least, tiles)), 1):
                for column, tile in enumerate(own, 1):
                    parts += [f"<|img_row_{row}_col_{column}|>", tile]
            parts.append("<|img_thumbnail|>")
        return ["<|image_start|>", *(parts if len(parts) > 3 else []), overview, "<|image_end|>"]

    model.skip(f"v.blk.{model.layers}.")  # some models take their features from the last layer but one
    merged: Op = Input("merged", model.width * merge**2)
    if model.has("mm.input_norm.weight"):
        merged = replace(vit.layer_norm(model, "mm.input_norm", merged), eps=NORM_EPS)
    positions = vit.stretched_positions(model, antialiased)
    return vit.projector(
        model,
        encoder=vit.encoder(model, vit.embed_patches(model)),
        inputs=lambda rows, columns: {"positions": positions(rows, columns)},
        join=vit.stacked,
        merger=vit.mlp(model, merged, "mm.1", "mm.2", "gelu_erf"),
        layout=layout,
        marker="<image>",
        placeholder="<image>",
        merge=merge,
        filter=filter,
    )


def tiled_size(size: Size, side: int, least: int, most: int) -> Size:
    """The grid nearest in shape. Of equally near ones, the largest that the picture would fill more than half."""

    def rank(shape: Size) -> tuple[float, int]:
        tiles = shape[0] * shape[1]
        return abs(size[0] / size[1] - shape[0] / shape[1]), -tiles if 2 * size[0] * size[
            1
        ] > tiles * side**2 else tiles

    shapes = [(across, down) for across in range(1, most + 1) for down in range(1, most // across + 1)]
    across, down = min((shape for shape in shapes if shape[0] * shape[1] >= least), key=rank)
    return across * side, down * side


def antialiased(size: int, side: int) -> NDArray[np.float64]:
    """Bilinear, with a filter that widens as it shrinks."""
    centres = (np.arange(size) + 0.5) * side / size - 0.5
    weights = np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(side)) / max(1, side / size))
    return weights / weights.sum(axis=1, keepdims=True)
