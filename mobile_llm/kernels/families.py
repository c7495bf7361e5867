"""The kernel families that run as work-groups, by name."""

import importlib
from dataclasses import replace

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.gpu import Axis, Change, GPUVariant

MODULES = {"adreno": "kernels_adreno", "mali": "kernels_mali", "generic": "mobile_llm.kernels.generic"}


def variants(family: str, profile: Profile) -> list[GPUVariant]:
    """One for each form of the dot product that this device can build, best first; the last is plain float."""
    return importlib.import_module(MODULES[family]).variants(profile)


def alternatives(variant: GPUVariant, profile: Profile, thorough: bool) -> list[Axis]:
    """The axes of a coordinate search, the likeliest gain first. Changes from different axes go together freely."""

    def is_other(change: Change) -> bool:
        changed = replace(variant, **change)
        return changed != variant and changed == changed.within(variant.most_lanes)

    axes = [list(filter(is_other, axis)) for axis in variant.axes(profile, thorough)]
    return [axis for axis in axes if axis]
