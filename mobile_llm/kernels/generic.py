"""The family for any OpenCL 1.2 GPU."""

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import GPUConfig, for_each_dot


def configs(profile: Profile) -> list[GPUConfig]:
    """Best first."""
    plain = GPUConfig.fitting(profile, group=128)
    return for_each_dot(plain, plain, profile, ("khr",))
