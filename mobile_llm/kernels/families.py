"""The kernel families that run as work-groups, by name."""

import importlib
from dataclasses import replace

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import Axis, Change, GPUConfig

MODULES = {
    "adreno": "kernels_adreno",
    "mali": "kernels_mali",
    "generic": "mobile_llm.kernels.generic",
    "baseline": "mobile_llm.kernels.baseline",
}


def configs(family: str, profile: Profile) -> list[GPUConfig]:
    """One for each form of the dot product that this device can build, best first; the last is plain float."""
    return importlib.import_module(MODULES[family]).configs(profile)


def alternatives(config: GPUConfig, profile: Profile, thorough: bool) -> list[Axis]:
    """The axes of a coordinate search, the likeliest gain first. Changes from different axes go together freely."""

    def is_other(change: Change) -> bool:
        changed = replace(config, **change)
        return changed.settings != config.settings and changed == changed.within(config.most_lanes)

    axes = [list(filter(is_other, axis)) for axis in config.axes(profile, thorough)]
    return [axis for axis in axes if axis]
