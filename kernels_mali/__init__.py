"""Kernels for Mali GPUs: warps of 16 lanes, 64 registers a lane, and local memory that is only cache."""

from dataclasses import dataclass

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import LARGEST_BUFFER, Axis, GPUConfig, axis, for_each_dot

WARP = 16
IMAGE_LINE = 1 << 16  # bytes


@dataclass(frozen=True, kw_only=True)
class MaliConfig(GPUConfig):
    family: str = "mali"
    has_half: bool = False
    image_line: int = IMAGE_LINE
    has_fma: bool = True
    tile_rows: int = 32  # two cache lines: half a warp, or a whole one of Bifrost's
    lanes: int = 2 * WARP
    prefill_tokens: int = 3  # 4 x 4 sums, as many products and half a block leave too few registers for addresses
    flush_every: int = 24  # the driver holds work back until it is flushed

    @property
    def folders(self) -> tuple[str, ...]:
        return ("kernels_mali/", *super().folders)

    @property
    def primitives(self) -> tuple[str, ...]:
        return (*super().primitives, "kernels_mali/primitives.cl")

    @property
    def constants(self) -> dict[str, int | str]:
        return super().constants | {"HAS_HALF": self.has_half}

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
    plain = MaliConfig.fitting(
        profile,
        group=8 * WARP if profile.generation == "5th-gen" else 4 * WARP,
        has_half=profile.vendor == "mali" and "cl_khr_fp16" in profile.extensions,
    )
    return for_each_dot(plain, plain, profile, ("arm_acc", "arm", "khr"))
