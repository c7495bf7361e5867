"""Kernels for Mali GPUs: warps of 16 lanes, 64 registers a lane, and local memory that is only cache."""

from dataclasses import dataclass, replace

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.config import MatrixShape
from mobile_llm.kernels.gpu import LARGEST_BUFFER, Axis, GPUConfig, axis, for_each_dot
from mobile_llm.weights.quants.layout import BLOCK, Layout

WARP = 16
IMAGE_LINE = 1 << 16  # bytes


@dataclass(frozen=True, kw_only=True)
class MaliConfig(GPUConfig):
    family: str = "mali"
    image_line: int = IMAGE_LINE
    has_fma: bool = True
    byte_floats: bool = True
    tile_rows: int = 32  # two cache lines: half a warp, or a whole one of Bifrost's
    lanes: int = 2 * WARP
    matrix: bool = False  # prefill uses arm_matrix_multiply
    prefill_group: int = 4 * WARP
    flush_every: int = 24  # the driver holds work back until it is flushed

    @property
    def folders(self) -> tuple[str, ...]:
        return ("kernels_mali/", *super().folders)

    @property
    def primitives(self) -> tuple[str, ...]:
        return (*super().primitives, "kernels_mali/primitives.cl")

    @property
    def constants(self) -> dict[str, int | str]:
        return super().constants | {"MATRIX": self.matrix}

    @property
    def label(self) -> str:
        return f"mali ({self.dot}, matrix)" if self.matrix else super().label

    @property
    def token_tile(self) -> int:
        """A word of each is one cache line."""
        return 16

    @property
    def row_tile(self) -> int:
        return 16

    @property
    def settings(self) -> str:
        return super().settings + " matrix" * self.matrix

    def matrix_shape(
        self, layouts: list[Layout], rows: int, cols: int, bucket: int, gated: bool = False
    ) -> MatrixShape:
        """With fewer tokens where each takes more registers: most of all where a block is unpacked into floats."""
        shape = super().matrix_shape(layouts, rows, cols, bucket, gated)
        quants = [layout.quant for layout in layouts if layout.quant]
        if quants and self.dot == "float":
            return replace(shape, tokens=1)
        crowded = gated or any(quant.group < BLOCK and quant.planes[0][0] < 4 for quant in quants)
        return replace(shape, tokens=min(shape.tokens, 4)) if crowded else shape

    def unrolls(self, layouts: tuple[Layout, ...]) -> bool:
        """Not the 512 lookups of a long step, which take many times as long to compile and gain little."""
        long = any(layout.quant and layout.quant.lookup and layout.step > 2 * BLOCK for layout in layouts)
        return super().unrolls(layouts) and not (long and self.lookup == "pairs")

    def prefill_shape(self) -> MatrixShape:
        """A warp has 16 rows, and the tokens of 4 lanes. The first warps share their tokens."""
        rows, tokens = min(self.prefill_group, 4 * WARP), 4 if self.dot == "float" else 8
        return MatrixShape(4, self.prefill_group, rows, tokens=tokens, token_lanes=4 * self.prefill_group // rows)

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        return [
            axis("matrix", False) if self.matrix else [],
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
    plain = MaliConfig.fitting(
        profile,
        group=8 * WARP if profile.generation == "5th-gen" else 4 * WARP,
        chunk=256 if profile.generation in ("midgard", "bifrost") else 512,
    )
    forms = for_each_dot(replace(plain, decode_rows=2), plain, profile, ("arm_acc", "arm", "khr"))
    has_matrix = "cl_arm_matrix_multiply" in profile.extensions and forms[0].signed_dot
    return [replace(forms[0], matrix=True), *forms] if has_matrix else forms  # type: ignore[call-arg]
