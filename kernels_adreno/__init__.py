"""Kernels for Adreno GPUs: waves of 64 or 128 lanes, many registers, real local memory, and no subnormals."""

from dataclasses import dataclass, replace

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import LARGEST_BUFFER, Axis, GPUConfig, axis, for_each_dot

WAVE = 64


@dataclass(frozen=True, kw_only=True)
class AdrenoConfig(GPUConfig):
    family: str = "adreno"
    roomy: bool = True  # before 7xx a lane has half the registers
    tile_rows: int = 64  # a quarter of a wave reads 256 bytes in a row
    lanes: int = WAVE
    float_tokens: int = 8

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

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        # Where 64-bit offsets are miscompiled, buffers are left to the float form.
        reads = self.dot != "float" and _has_images(profile) and "wide_offsets" not in profile.faults
        return [
            axis("image", False, True) if reads and not self.without_images else [],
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
    plain = AdrenoConfig.fitting(
        profile,
        roomy=roomy,
        group=4 * WAVE if roomy else 2 * WAVE,
        prefill_tokens=16 if roomy else 8,
        few_rows=4 if roomy else 2,
    )
    return for_each_dot(plain, replace(plain, image=_has_images(profile)), profile, ("qcom", "khr"))
