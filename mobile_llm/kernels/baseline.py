"""The last resort on a GPU: the plainest scalar OpenCL C, which shares no loop with the other families.

It has no vectors, images, local memory, barriers or dot products, and its activations are never quantised.
"""

from dataclasses import dataclass, replace

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.abi import AS_FLOATS
from mobile_llm.kernels.gpu import Axis, GPUConfig
from mobile_llm.weights.quants.layout import Layout


@dataclass(frozen=True, kw_only=True)
class BaselineConfig(GPUConfig):
    family: str = "baseline"

    @property
    def folders(self) -> tuple[str, ...]:
        return ("baseline/", *super().folders)

    @property
    def primitives(self) -> tuple[str, ...]:
        """The shared ones are for the templates that serve no user, such as the probe of bandwidth."""
        return (*super().primitives, "baseline/primitives.cl")

    def widens(self, layout: Layout, bucket: int) -> bool:
        return False

    def input_form(self, layout: Layout, bucket: int) -> int:
        return AS_FLOATS

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        return []

    def lanes_for(self, items: int) -> int:
        return self.lanes

    def delta_shape(self, key_size: int, value_size: int) -> tuple[int, int, int]:
        """A lane takes one value, so a group has `vector` lanes for each column."""
        return self.vector, max(1, self.lanes // self.vector), 1


def configs(profile: Profile) -> list[GPUConfig]:
    return [replace(BaselineConfig.fitting(profile, group=64), chunk=32)]
