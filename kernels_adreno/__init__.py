"""Kernels for Adreno GPUs."""

from dataclasses import replace

from mobile_llm.device.profile import Profile
from mobile_llm.kernels import generic
from mobile_llm.kernels.gpu import GPUVariant


def variants(profile: Profile) -> list[GPUVariant]:
    """Best first."""
    return [replace(variant, family="adreno") for variant in generic.variants(profile)]
