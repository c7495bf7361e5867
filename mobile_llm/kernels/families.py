"""The kernel families that run as work-groups, by name."""

import importlib

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import GPUVariant

MODULES = {"adreno": "kernels_adreno", "mali": "kernels_mali", "generic": "mobile_llm.kernels.generic"}


def variants(family: str, profile: Profile) -> list[GPUVariant]:
    """One for each form of the dot product that this device can build, best first; the last is plain float."""
    return importlib.import_module(MODULES[family]).variants(profile)
