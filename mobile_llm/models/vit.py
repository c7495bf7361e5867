"""What projectors share: their file's hyperparameters, and the layers of a vision transformer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobile_llm.compiler.ops import Activate, Activation, Add, EncoderAttention, Input, LayerNorm, Matmul
from mobile_llm.graph import Floats, Op
from mobile_llm.images.picture import Filter, Pixels
from mobile_llm.images.tiles import Box, Detail, Size, Tile, pages
from mobile_llm.kernels.config import round_up
from mobile_llm.models.layers import linear
from mobile_llm.models.source import MAX_HEAD_SIZE, MAX_LAYERS, Block, Source, Tensors
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.narrowing import BLOCK, narrowed
from mobile_llm.weights.tensor import Tensor

MAX_SIDE = 4096  # pixels
MAX_PATCHES = 8192  # of a tile


class VisionSource(Source):
    """An mmproj file. Its tensors for sound are left alone. With `int8`, the layers' matrices are read as Q8_0."""

    def __init__(self, file: GGUFFile, int8: bool) -> None:
        Tensors.__init__(self, file, "", dict(file.tensors), 0.0)
        self.architecture, self.keys_read = "clip.vision", set()
        self.int8 = int8
        self.eps = self.number("attention.layer_norm_epsilon", most=1.0)
        self.width, self.layers = self.count("embedding_length"), self.count("block_count", most=MAX_LAYERS)
        self.patch, self.side = self.count("patch_size", most=64), self.count("image_size", most=MAX_SIDE)
        heads = self.count("attention.head_count", least=-(-self.width // MAX_HEAD_SIZE))
        if self.width % heads:
            raise self.absurd("attention.head_count", heads, f"a divisor of {self.width}")
        self.head_size = self.width // heads
        self.blocks = [Block(self, index, heads, heads, 0) for index in range(self.layers)]
        for block in self.blocks:
            block.prefix = f"v.{block.prefix}"
        self.mean, self.std = self._colour("image_mean", least=0.0), self._colour("image_std", least=1e-3)
        self.skip("a.", "mm.a.")

    def merge(self, default: int, key: str = "projector.scale_factor") -> int:
        """How many patches, across and down, become one token."""
        return self.count(key, default, most=16)

    def square(self, side: int, merge: int) -> int:
        """The patches along the side of a square tile."""
        if side % (self.patch * merge) or (side // self.patch) ** 2 > MAX_PATCHES:
            raise self.refusal(f"has tiles of {side} pixels, which its patches of {self.patch} cannot cover")
        return side // self.patch

    def rows(self, name: str) -> int:
        return self.tensor(f"{name}.weight", None, None).rows

    def layer_product(self, block: Block, x: Op, rows: dict[str, int]) -> Matmul:
        product = linear(block, x, rows)
        return replace(product, weights=tuple(self.matrix(each, *each.shape) for each in product.weights))

    def matrix(self, stored: Tensor, rows: int, cols: int) -> Tensor:
        return narrowed(stored, rows, cols) if self.int8 and cols % BLOCK == 0 else stored

    def _colour(self, key: str, least: float) -> Floats:
        values = self.get(key, np.ndarray).astype(np.float32)
        if values.shape != (3,) or not ((values >= least) & (values <= 255)).all():
            raise self.absurd(key, values[:4], "three numbers, for red, green and blue")
        return values


@dataclass(frozen=True, kw_only=True)
class Projector:
    """Patches go through `encoder`, are joined into tokens on the host, and go through `merger`."""

    encoder: Op  # from the input "patches" and those of `inputs`
    inputs: Callable[[int, int], dict[str, Floats]]  # for so many rows and columns of patches
    join: Callable[[Floats], Floats]  # [tokens, a token's patches row by row, width] -> the merger's input
    merger: Op  # from the input "merged"
    layout: Callable[[Size, Detail], list[str | Tile]]  # what stands for a picture in the prompt
    marker: str  # the token that the chat template writes for a picture
    frame: tuple[str, str] = ("", "")  # what the template writes before and after the marker
    placeholder: str  # the token in whose place a tile's embeddings stand
    patch: int
    merge: int
    mean: Floats
    std: Floats
    filter: Filter

    def grid(self, tile: Tile) -> tuple[int, int]:
        """The rows and columns of its tokens."""
        width, height = tile.size
        return height // (self.patch * self.merge), width // (self.patch * self.merge)

    def paged_layout(self, size: Size, detail: Detail) -> Iterator[tuple[Box, str | Tile]]:
        """The layout of each page of a picture, as if each had come by itself."""
        for number, page in enumerate(pages(size, detail)):
            between = [self.frame[1] + self.frame[0]] if number else []
            yield from (
                (page, part) for part in (*between, *self.layout((page[2] - page[0], page[3] - page[1]), detail))
            )

    def encoder_inputs(self, pixels: Pixels) -> dict[str, Floats]:
        """Patches go row by row, each as [colour, y, x]."""
        rows, columns = pixels.shape[0] // self.patch, pixels.shape[1] // self.patch
        patches = pixels.reshape(rows, self.patch, columns, self.patch, 3).transpose(0, 2, 4, 1, 3).astype(np.float32)
        patches -= 255 * self.mean[:, None, None]
        patches /= 255 * self.std[:, None, None]
        return {"patches": patches.reshape(rows * columns, -1), **self.inputs(rows, columns)}

    def merger_inputs(self, hidden: Floats, pixels: Pixels) -> dict[str, Floats]:
        columns = pixels.shape[1] // (self.patch * self.merge)
        squares = hidden.reshape(-1, self.merge, columns, self.merge, hidden.shape[1]).transpose(0, 2, 1, 3, 4)
        return {"merged": self.join(squares.reshape(-1, self.merge**2, hidden.shape[1]))}


def projector(model: VisionSource, **fields: Any) -> Projector:
    usual: dict[str, Any] = {"patch": model.patch, "mean": model.mean, "std": model.std}
    return Projector(**usual | fields)


def stacked(squares: Floats) -> Floats:
    """Pixel shuffle."""
    return squares.reshape(len(squares), -1)


def averaged(squares: Floats) -> Floats:
    return squares.mean(axis=1)


def layer_norm(owner: Tensors, name: str, x: Op) -> LayerNorm:
    return LayerNorm(x, owner.floats(f"{name}.weight", x.width), owner.eps, owner.floats(f"{name}.bias", x.width))


def embed_patches(model: VisionSource) -> Matmul:
    """A convolution whose stride is its size is a product with each patch."""
    kernel = model.tensor("v.patch_embd.weight", model.width, 3, model.patch, model.patch)
    weight = replace(kernel, shape=(model.width, 3 * model.patch**2))
    bias = model.floats("v.patch_embd.bias", model.width) if model.has("v.patch_embd.bias") else None
    return Matmul(Input("patches", weight.cols), (weight,), bias)


def mlp(owner: Tensors, x: Op, first: str, second: str, activation: Activation) -> Op:
    hidden, width = (owner.tensor(f"{name}.weight", None, None).rows for name in (first, second))
    return linear(owner, Activate(linear(owner, x, {first: hidden}), activation), {second: width})


def encoder(model: VisionSource, patches: Op, rotation: Op | None = None) -> Op:
    """SigLIP's stack, with the input "positions" added to the patches."""
    x = Add(patches, Input("positions", model.width))
    width, size = model.width, model.head_size
    for block in model.blocks:
        rows = {"attn_qkv": 3 * width} if block.has("attn_qkv.weight") else {f"attn_{each}": width for each in "qkv"}
        q, k, v = model.layer_product(block, layer_norm(block, "ln1", x), rows).split(width, width, width)
        heads = EncoderAttention(q, k, v, size, size**-0.5, rotation=rotation)
        x = Add(x, model.layer_product(block, heads, {"attn_out": width}))
        x = Add(x, feed_forward(model, block, layer_norm(block, "ln2", x)))
    return layer_norm(model, "v.post_ln", x)


def feed_forward(model: VisionSource, block: Block, x: Op) -> Op:
    # Files from before May 2025 have these two names the wrong way round.
    swapped = block.tensor("ffn_up.weight", None, None).cols != x.width
    first, second = ("ffn_down", "ffn_up") if swapped else ("ffn_up", "ffn_down")
    up = block.tensor(f"{first}.weight", None, x.width)
    down = block.tensor(f"{second}.weight", x.width, up.rows)
    # SigLIP's 4304 values are not whole blocks. Those that are added stay 0.
    hidden = round_up(up.rows, BLOCK) if model.int8 and x.width % BLOCK == 0 else up.rows
    bias = np.pad(block.floats(f"{first}.bias", up.rows), (0, hidden - up.rows))
    activated = Activate(Matmul(x, (model.matrix(up, hidden, x.width),), bias), "gelu")
    return Matmul(activated, (model.matrix(down, x.width, hidden),), block.floats(f"{second}.bias", x.width))


def fixed_positions(model: VisionSource, merge: int) -> Callable[[int, int], dict[str, Floats]]:
    table = model.tensor("v.position_embd.weight", model.square(model.side, merge) ** 2, model.width)
    return lambda rows, columns: {"positions": table.floats()}


def stretched_positions(
    model: VisionSource, weights: Callable[[int, int], NDArray[np.float64]]
) -> Callable[[int, int], Floats]:
    """The square table of positions, resampled. `weights(size, side)` is [size, side], for one axis."""
    side = round(model.rows("v.position_embd") ** 0.5)
    table = model.tensor("v.position_embd.weight", side * side, model.width)

    def positions(rows: int, columns: int) -> Floats:
        down, across = (weights(size, side).astype(np.float32) for size in (rows, columns))
        stretched = np.einsum("ry,yxw->rxw", down, table.floats().reshape(side, side, -1))
        return np.einsum("cx,rxw->rcw", across, stretched).reshape(rows * columns, -1)

    return positions


def axial_rotation(model: VisionSource, base: float) -> Callable[[NDArray[np.intp]], Floats]:
    """2-D RoPE: from coordinates [2, patches], half of a head's pairs turn by the first and half by the second."""
    if model.head_size % 4:
        raise model.refusal(f"has heads of {model.head_size} values, which cannot be turned along two axes")
    frequencies = base ** -np.linspace(0, 1, model.head_size // 4, endpoint=False)

    def rotation(coordinates: NDArray[np.intp]) -> Floats:
        angles = (coordinates.T[:, :, None] * frequencies).reshape(coordinates.shape[1], -1)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)

    return rotation
