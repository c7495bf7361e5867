"""The family for any OpenCL 1.2 GPU."""

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import GPUVariant, for_each_dot


def variants(profile: Profile) -> list[GPUVariant]:
    """Best first."""
    plain = GPUVariant.fitting(profile, group=128)
    return for_each_dot(plain, plain, profile, ("khr",))
