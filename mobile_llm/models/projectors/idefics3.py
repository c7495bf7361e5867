"""SmolVLM and Idefics3: square tiles and an overview through SigLIP, a pixel shuffle, and one matrix."""

from mobile_llm.compiler.ops import Input
from mobile_llm.images.tiles import Detail, Size, Tile, grid, whole
from mobile_llm.models import vit
from mobile_llm.models.layers import linear

ARCHITECTURES = ("llama",)
AUTO_TILES = 6
FRAME = "<fake_token_around_image>"


def build(model: vit.VisionSource) -> vit.Projector:
    merge, side = model.merge(2), model.side
    longest = model.count("preproc_image_size", 4 * side, most=vit.MAX_SIDE)

    def layout(size: Size, detail: Detail) -> list[str | Tile]:
        edge = longest if detail == "high" else side
        if detail == "auto":
            edges = range(side, min(longest, max(size) + side // 2) + 1, side)
            edge = max((each for each in edges if tile_count(size, each, side) <= AUTO_TILES), default=side)
        resizes = sizes(size, edge, side)
        parts: list[str | Tile] = []
        if max(resizes[-1]) > side:
            for row, tiles in enumerate(grid(side, *resizes), 1):
                for column, tile in enumerate(tiles, 1):
                    parts += [f"{FRAME}<row_{row}_col_{column}>", tile]
                parts.append("\n")
            parts.append("\n")
        return [*parts, f"{FRAME}<global-img>", whole(*resizes, (side, side)), FRAME]

    return vit.projector(
        model,
        encoder=vit.encoder(model, vit.embed_patches(model)),
        inputs=vit.fixed_positions(model, merge),
        join=vit.stacked,
        merger=linear(model, Input("merged", model.width * merge**2), {"mm.model.fc": model.rows("mm.model.fc")}),
        layout=layout,
        marker="<image>",
        placeholder="<image>",
        merge=merge,
        filter="lanczos",
    )


def sizes(size: Size, edge: int, side: int) -> tuple[Size, Size]:
    """The longer side becomes `edge`, and then both grow to whole tiles. The roundings are the processor's."""

    def with_longer(size: Size, longer: int, unit: int) -> Size:
        ratio = size[0] / size[1]
        shorter = int(longer / ratio if ratio >= 1 else longer * ratio)
        shorter = max(1, -(-shorter // unit) * unit)
        return (longer, shorter) if ratio >= 1 else (shorter, longer)

    first = with_longer(size, edge, 2)
    width, height = with_longer(first, -(-edge // side) * side, side)
    return first, (max(width, side), max(height, side))


def tile_count(size: Size, edge: int, side: int) -> int:
    width, height = sizes(size, edge, side)[1]
    return width * height // side**2
