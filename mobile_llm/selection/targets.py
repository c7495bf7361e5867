"""A target is one way to run a graph on kernels: a config, a device, and on the CPU a number of threads."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.program import Program
from mobile_llm.device import cpu as processor
from mobile_llm.device import driver
from mobile_llm.device.profile import Profile
from mobile_llm.errors import DeviceError
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels import cpu, families
from mobile_llm.kernels.cpu import CPUConfig
from mobile_llm.kernels.gpu import LARGEST_BUFFER, GPUConfig
from mobile_llm.runtime.cpu_runner import CPURunner
from mobile_llm.runtime.device import Device
from mobile_llm.runtime.executable import Info
from mobile_llm.runtime.gpu_runner import GPURunner
from mobile_llm.runtime.runner import Runner

CPU_PLACES = ("the CPU", "the CPU through OpenCL")


@dataclass(frozen=True)
class Target:
    config: CPUConfig | GPUConfig
    profile: Profile | None = None  # of the OpenCL device; None for kernels built by clang
    threads: int = 0  # of the CPU family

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
    def unthreaded(self) -> "Target":
        """The same kernels run on any number of threads, and share a verdict."""
        return dataclasses.replace(self, threads=0)

    def changed(self, change: dict[str, Any]) -> "Target":
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **change))

    def narrowed(self, limit: int) -> "Target":
        assert isinstance(self.config, GPUConfig)
        return dataclasses.replace(self, config=self.config.within(limit))

    def compile(self, graph: Graph, context: int, kv: KVType) -> Program:
        return compile_graph(graph, self.config, context, kv, self.max_alloc)

    def runner(self) -> Runner:
        if isinstance(self.config, GPUConfig):
            assert self.profile
            return GPURunner(self.config, self.profile, self.device())
        return CPURunner(self.config, self.threads)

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
    """Those that run as work-groups: the device's own family and then the generic one, unless a family is forced."""
    names = [family] if family else dict.fromkeys([profile.family, "generic"])
    return [Target(config, profile) for name in names for config in families.configs(name, profile)]


def cpu_targets() -> list[Target]:
    """The CPU family, the best instruction set first."""
    threads = thread_counts()[0]
    return [Target(config, None, threads) for config in cpu.configs(processor.features())]


def thread_counts() -> list[int]:
    """Those worth timing, the likeliest first. Each takes in whole clusters of cores, or every other of many alike."""
    speeds = [core.top_khz for core in processor.usable_cores()]
    ends = {sum(other >= speed for other in speeds) for speed in speeds}
    if len(ends) == 1 and len(speeds) >= 4:
        return [len(speeds), len(speeds) // 2]
    counts = sorted((end for end in ends if end >= min(2, len(speeds))), reverse=True)
    if len(counts) > 1 and counts[1] >= 4:  # beside that many, the little cores add more heat than speed
        counts[:2] = counts[1], counts[0]
    return counts
