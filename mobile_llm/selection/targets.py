"""A target is one way to run a graph on kernels: a config, a device, and the cores that the host's threads run on."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.program import Program
from mobile_llm.device import cpu as processor
from mobile_llm.device import driver, toolchain
from mobile_llm.device.affinity import Placement
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels import compilers, cpu, families
from mobile_llm.kernels.baseline import BaselineConfig
from mobile_llm.kernels.cpu import CPUConfig
from mobile_llm.kernels.gpu import LARGEST_BUFFER, GPUConfig
from mobile_llm.kernels.source import Kernel
from mobile_llm.runtime.cpu_runner import CPURunner
from mobile_llm.runtime.device import Device
from mobile_llm.runtime.executable import Info
from mobile_llm.runtime.gpu_runner import GPURunner
from mobile_llm.runtime.runner import Runner

DEFAULT_PLACEMENT = Placement()
PLACEMENT = "placement"  # the one name in a change that is not a field of the config
PLAIN_DOTS = ("float", "portable")
CPU_PLACES = ("the CPU", "the CPU through OpenCL")


@dataclass(frozen=True)
class Target:
    config: CPUConfig | GPUConfig
    profile: Profile | None = None  # of the OpenCL device; None for kernels built by clang
    placement: Placement = DEFAULT_PLACEMENT

    @property
    def on_gpu(self) -> bool:
        return bool(self.profile and self.profile.is_gpu)

    @property
    def place(self) -> str:
        """For a sentence."""
        return f"the {self.profile.title}" if self.profile and self.on_gpu else CPU_PLACES[bool(self.profile)]

    @property
    def label(self) -> str:
        name = self.config.label if isinstance(self.config, GPUConfig) else self.config.dot
        return f"{name} kernels on {self.place}"

    @property
    def max_alloc(self) -> int:
        """The CPU family works in the process's own memory."""
        return self.profile.max_alloc if self.profile and isinstance(self.config, GPUConfig) else LARGEST_BUFFER

    @property
    def plain(self) -> bool:
        """Whether it does without packed dot products."""
        return self.config.dot in PLAIN_DOTS

    @property
    def last_resort(self) -> bool:
        """Whether it is so simple that a compiler which fails on all others may still take it."""
        return isinstance(self.config, BaselineConfig)

    @property
    def unplaced(self) -> "Target":
        """The same kernels run on any cores, and share a verdict."""
        return dataclasses.replace(self, placement=DEFAULT_PLACEMENT)

    def changed(self, change: dict[str, Any]) -> "Target":
        """The values are as JSON gives them back."""
        fields, placement = dict(change), self.placement
        if saved := fields.pop(PLACEMENT, None):
            placement = Placement(**saved | {"chip": tuple(saved["chip"])})
        return Target(dataclasses.replace(self.config, **fields), self.profile, placement)

    def sources(self, kernels: Iterable[Kernel]) -> list[str]:
        """All that a compiler is given for these."""
        if isinstance(self.config, GPUConfig):
            return [self.config.options, *map(self.config.program, kernels)]
        return [self.config.march, self.config.program({}), *(kernel.text for kernel in kernels)]

    def compiler(self) -> object:
        """For a cache's key."""
        if self.profile:
            return self.profile.key
        clang = compilers.find_clang()
        return clang and [toolchain.identity(clang), compilers.CLANG_FLAGS]

    def narrowed(self, limit: int) -> "Target":
        assert isinstance(self.config, GPUConfig)
        return dataclasses.replace(self, config=self.config.within(limit))

    def compile(self, graph: Graph, context: int, kv: KVType) -> Program:
        return compile_graph(graph, self.config, context, kv, self.max_alloc)

    def runner(self) -> Runner:
        if isinstance(self.config, GPUConfig):
            assert self.profile
            return GPURunner(self.config, self.profile, self.device(), self.placement)
        return CPURunner(self.config, self.placement)

    def open(self, reason: str = "") -> Device:
        return Device(self.runner(), self.info(reason))

    def device(self) -> Any:
        """pyopencl's."""
        for profile, device in driver.find_devices():
            if self.profile and profile.key == self.profile.key:
                return device
        raise DeviceError("the device is gone")

    def info(self, reason: str) -> Info:
        if self.profile is None:
            return Info("native", "cpu", None, self.config.family, reason)
        title = self.profile.title if self.on_gpu else None
        return Info("opencl", self.profile.vendor, title, self.config.family, reason)


def group_targets(profile: Profile, family: str | None) -> list[Target]:
    """Those that run as work-groups: the device's own family, the generic one and the baseline, or a forced one."""
    names = [family] if family else dict.fromkeys([profile.family, "generic", "baseline"])
    return [Target(config, profile) for name in names for config in families.configs(name, profile)]


def cpu_targets() -> list[Target]:
    """The CPU family, the best instruction set first."""
    return [Target(config) for config in cpu.configs(processor.features())]
