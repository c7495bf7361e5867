"""The family for any OpenCL 1.2 GPU."""

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import GPUVariant
from mobile_llm.kernels.variant import power_of_two_below


def variants(profile: Profile) -> list[GPUVariant]:
    """Best first."""
    dots = [dot for dot in profile.dots if dot == "nvidia" or (dot == "khr" and "CL3.0" in profile.standards)]
    group = power_of_two_below(min(128, profile.max_group, profile.local_bytes // 128))
    return [
        GPUVariant(
            family="generic",
            dot=dot,
            options="-cl-std=CL3.0" if dot == "khr" else "",
            mad="fma" if profile.vendor == "nvidia" else "mad",
            local_bytes=min(profile.local_bytes, 32768),
            most_lanes=power_of_two_below(min(profile.max_group, profile.local_bytes // 128)),
            memory=profile.memory_strategies[0],
            group=group,
            lanes=min(32, group),
            busy_lanes=profile.compute_units * 1024,
        )
        for dot in [*dots, "float"]
    ]
