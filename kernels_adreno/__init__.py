"""Kernels for Adreno GPUs: waves of 64 or 128 lanes, many registers, real local memory, and no subnormals."""

from dataclasses import dataclass, replace
from pathlib import Path

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import LARGEST_BUFFER, Axis, GPUConfig, axis, for_each_dot
from mobile_llm.weights.quants.layout import Layout

HERE = Path(__file__).parent
WAVE = 64


@dataclass(frozen=True, kw_only=True)
class AdrenoVariant(GPUConfig):
    family: str = "adreno"
    scalar_unpack: bool = False
    roomy: bool = True  # before 7xx a lane has half the registers
    tile_rows: int = 64  # a quarter of a wave reads 256 bytes in a row
    lanes: int = WAVE
    float_tokens: int = 8

    @property
    def images(self) -> tuple[str, ...]:
        return ("weights", "q8") if self.image else ()

    def primitives(self) -> list[Path]:
        own = [HERE / "scalar_unpack.cl"] * self.scalar_unpack + [HERE / "image.cl"] * self.image
        return [*own, HERE / "dot.cl"]

    def stages(self, bucket: int) -> bool:
        return bucket == self.chunk and self.dot != "float" and self.local_bytes >= 16384

    def tile_for(self, layout: Layout, bucket: int) -> Path:
        return HERE / "tile.cl" if self.stages(bucket) else super().tile_for(layout, bucket)

    def unroll(self, layout: Layout, bucket: int) -> int:
        return super().unroll(layout, bucket) if self.roomy or not (layout.quant and layout.quant.lookup) else 1

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        # Where 64-bit offsets are miscompiled, buffers are left to the float form.
        reads = self.dot != "float" and _has_images(profile) and "wide_offsets" not in profile.faults
        return [
            axis("image", False, True) if reads else [],
            axis("prefill_tokens", 8, 16 if self.roomy else 4, *[4] * (thorough and self.roomy)),
            *super().axes(profile, thorough),
            axis("flush_every", 0, 10, 40) if thorough else [],
        ]


def _has_images(profile: Profile) -> bool:
    """Whether any buffer fits in an image, at the 8 bytes a texel of the kernels with 2 rows a lane."""
    return 8 * profile.image_1d_texels >= min(profile.max_alloc, LARGEST_BUFFER)


def configs(profile: Profile) -> list[GPUConfig]:
    """Best first."""
    roomy = profile.generation not in ("5xx", "6xx")
    plain = AdrenoVariant.fitting(
        profile,
        roomy=roomy,
        group=4 * WAVE if roomy else 2 * WAVE,
        prefill_tokens=16 if roomy else 8,
        scalar_unpack="vector_unpack" in profile.faults,
    )
    return for_each_dot(plain, replace(plain, image=_has_images(profile)), profile, ("qcom", "khr"))
