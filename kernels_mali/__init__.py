"""Kernels for Mali GPUs: warps of 16 lanes, 64 registers a lane, and local memory that is only cache."""

from dataclasses import dataclass
from pathlib import Path

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.kernels.gpu import LARGEST_BUFFER, Axis, GPUConfig, axis, for_each_dot
from mobile_llm.weights.quants.layout import BLOCK, Layout

HERE = Path(__file__).parent
WARP = 16
IMAGE_LINE = 1 << 16  # bytes


@dataclass(frozen=True, kw_only=True)
class MaliVariant(GPUConfig):
    family: str = "mali"
    has_half: bool = False
    image_line: int = IMAGE_LINE
    mad: str = "fma"
    tile_rows: int = 32  # two cache lines: half a warp, or a whole one of Bifrost's
    lanes: int = 2 * WARP
    prefill_tokens: int = 3  # 4 x 4 sums, as many products and half a block leave too few registers for addresses
    decode_blocks: int = 8
    queries: int = 4
    flush_every: int = 24  # the driver holds work back until it is flushed

    def primitives(self) -> list[Path]:
        return [HERE / "halves.cl"] * self.has_half + [HERE / "image.cl"] * self.image + [HERE / "dot.cl"]

    def prefill_tile(self, layout: Layout) -> tuple[int, int]:
        """A type with two planes or two scales to a block is dear to unpack: fewer rows then meet more tokens."""
        dear = layout.quant and (len(layout.quant.planes) > 1 or layout.quant.group < BLOCK)
        return (2, 8) if dear and self.dot != "float" else super().prefill_tile(layout)

    def tile_for(self, layout: Layout, bucket: int) -> Path:
        if self.dot == "float":
            return super().tile_for(layout, bucket)
        return HERE / ("tile.cl" if self._by_halves(layout, bucket) else "narrow_tile.cl")

    def unroll(self, layout: Layout, bucket: int) -> int:
        """Where a step is two blocks, writing both out saves choosing between their scales."""
        return 2 if self._by_halves(layout, bucket) and layout.step == 2 * BLOCK else super().unroll(layout, bucket)

    def _by_halves(self, layout: Layout, bucket: int) -> bool:
        return self.dot != "float" and (bucket == 1 or (bucket > FEW_TOKENS and self.prefill_tile(layout)[0] == 4))

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        return [
            axis("polling", False, True),  # a sleeping host can halve the GPU's speed
            axis("image", False, True) if self.dot != "float" and _has_images(profile) else [],
            *(each for each in super().axes(profile, thorough) if "polling" not in each[0]),
            axis("flush_every", 0, 8, 24, *[2] * thorough),
        ]


def _has_images(profile: Profile) -> bool:
    """Whether any buffer, rounded up to whole lines, can be seen as an image."""
    largest, (width, height) = min(profile.max_alloc, LARGEST_BUFFER), profile.image_2d_size
    fits = largest % IMAGE_LINE == 0 and width >= IMAGE_LINE // 8 and height >= largest // IMAGE_LINE
    return fits and "cl_khr_image2d_from_buffer" in profile.extensions


def configs(profile: Profile) -> list[GPUConfig]:
    """Best first."""
    plain = MaliVariant.fitting(
        profile,
        group=8 * WARP if profile.generation == "5th-gen" else 4 * WARP,
        has_half=profile.vendor == "mali" and "cl_khr_fp16" in profile.extensions,
    )
    return for_each_dot(plain, plain, profile, ("arm_acc", "arm", "khr"))
