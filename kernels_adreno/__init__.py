"""Kernels for Adreno GPUs: waves of 64 or 128 lanes, many registers, real local memory, and no subnormals."""

from dataclasses import dataclass, replace

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.config import MatrixShape, power_of_two_below
from mobile_llm.kernels.gpu import LARGEST_BUFFER, Axis, GPUConfig, axis, for_each_dot
from mobile_llm.weights.quants.layout import Layout

WAVE = 64
TILES = ((4, 8), (4, 16), (8, 8), (8, 16))  # rows and tokens of a lane in prefill


@dataclass(frozen=True, kw_only=True)
class AdrenoConfig(GPUConfig):
    family: str = "adreno"
    roomy: bool = True  # before 7xx a lane has half the registers
    tile_rows: int = 64  # a quarter of a wave reads 256 bytes in a row
    lanes: int = WAVE
    float_tokens: int = 8
    prefill_rows: int  # of a lane
    prefill_tokens: int = 16

    @property
    def images(self) -> tuple[str, ...]:
        return ("weights", "q8") if self.image else ()

    @property
    def folders(self) -> tuple[str, ...]:
        return ("kernels_adreno/", *super().folders)

    @property
    def primitives(self) -> tuple[str, ...]:
        return (*super().primitives, "kernels_adreno/primitives.cl")

    @property
    def signed_dot(self) -> bool:
        return False

    @property
    def token_tile(self) -> int:
        return self.prefill_shape().tokens

    @property
    def prefill_words(self) -> int:
        return min(super().prefill_words, 512 // (self.prefill_rows * self.prefill_tokens))

    def unrolls(self, layouts: tuple[Layout, ...]) -> bool:
        """Two blocks' lookups are in flight together, and each takes a register."""
        lookups = any(layout.quant and layout.quant.lookup for layout in layouts)
        return super().unrolls(layouts) and (self.roomy or not lookups)

    def prefill_shape(self) -> MatrixShape:
        """A wave has one tile of tokens, whose span takes 276 bytes of local memory for each."""
        row_lanes = min(WAVE, self.prefill_group)
        token_lanes = self.prefill_group // row_lanes
        tokens = power_of_two_below(min(self.prefill_tokens, self.local_bytes // (276 * token_lanes)))
        rows = row_lanes * self.prefill_rows
        return MatrixShape(self.prefill_rows, self.prefill_group, rows, tokens=tokens, token_lanes=token_lanes)

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        # Where 64-bit offsets are miscompiled, buffers are left to the float form.
        reads = self.dot != "float" and _has_images(profile) and "wide_offsets" not in profile.faults
        return [
            axis("image", False, True) if reads and not self.without_images else [],
            [
                {"prefill_rows": rows, "prefill_tokens": tokens}
                for rows, tokens in TILES
                if self.roomy or rows * tokens <= 32
            ],
            *super().axes(profile, thorough),
            axis("flush_every", 0, 10, 40) if thorough else [],
        ]


def _has_images(profile: Profile) -> bool:
    """Whether any buffer fits in an image, at the 8 bytes a texel of the kernels with 2 rows a lane."""
    return 8 * profile.image_1d_texels >= min(profile.max_alloc, LARGEST_BUFFER)


def configs(profile: Profile) -> list[GPUConfig]:
    """Best first."""
    roomy = profile.generation not in ("5xx", "6xx")
    packed = AdrenoConfig.fitting(
        profile,
        roomy=roomy,
        group=4 * WAVE if roomy else 2 * WAVE,
        prefill_tokens=16 if roomy else 8,
        chunk=512 if roomy else 256,
        prefill_rows=8 if roomy and profile.shares_ram else 4,  # a desktop has more lanes than large tiles would fill
        few_rows=4 if roomy else 2,
    )
    plain = replace(packed, few_rows=2, decode_rows=4 if roomy else 2)  # a quant as a float takes a whole register
    return for_each_dot(plain, replace(packed, image=_has_images(profile)), profile, ("qcom", "khr"))
