"""What an OpenCL device is and what it can do, from its strings and queries."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from mobile_llm.device import cpu

# What each vendor's devices call themselves, in the platform's, the maker's or the device's name.
VENDORS = {
    "adreno": r"qualcomm|adreno|\bFD\d{3}",
    "mali": r"\bmali\b|immortalis|^ARM Platform",
    "powervr": r"powervr|imagination",
    "xclipse": r"xclipse|samsung",
    "nvidia": r"nvidia",
    "amd": r"\bAMD\b|advanced micro|radeon",
    "intel": r"\bintel\b",
    "apple": r"\bapple\b",
}
# These two reuse the vendors' device names, with compilers and extensions of their own.
LAYERED_PLATFORMS = ("rusticl", "clvk")
VENDOR_PLATFORMS = {"adreno": "QUALCOMM", "mali": "ARM"}

MALI_GENERATIONS = {
    "midgard": r"T\d+",
    "bifrost": r"G(31|51|52|71|72|76)",
    "valhall": r"G(57|68|77|78|[3567]1[05])(AE)?",
    "5th-gen": r"G([679]2[05]|1)",
}
MALI_CODE_NAMES = {"LODX": "G610", "TODX": "G710"}

DOT_EXTENSIONS = {
    "qcom": "cl_qcom_dot_product8",
    "khr": "cl_khr_integer_dot_product",
    "arm_acc": "cl_arm_integer_dot_product_accumulate_int8",
    "arm": "cl_arm_integer_dot_product_int8",
}

# Faults reported against Qualcomm's compilers, with the versions that have them. A fault follows the compiler, not
# the GPU. The self-check guards every device alike, so an entry only spares a kernel that is bound to fail.
ADRENO_FAULTS = {
    "wide_offsets": r"E031\.(3[0-8]|41)\.",  # ulong offset arithmetic gives wrong addresses
    "vector_unpack": r"E031\.(3[0-8]|41)\.",  # bit operations on int4 and convert_*4 give garbage
    "mixed_precision_attention": r"E031\.41\.",  # the compiler crashes on float beside half in attention
    "slow_short": r"E031\.41\.",  # 16-bit integer operations are very slow
    "unreliable": r"E031\.47\.12\b",  # build errors and wrong results; only a system update helps
    "saturating_dot": r"E031\.47\.18\.50\b",  # the compiler crashes on dot_acc_sat_4x8packed
    "implicit_half": r"E17\.",  # conversions to half must be written out
}

SVM_COARSE, SVM_FINE = 1, 2  # bits of CL_DEVICE_SVM_CAPABILITIES


@dataclass(frozen=True)
class Profile:
    """The fields are the driver's own answers; the defaults are the least that OpenCL 1.2 promises."""

    platform: str = ""
    platform_version: str = ""
    name: str = ""
    maker: str = ""  # CL_DEVICE_VENDOR
    version: str = ""
    driver: str = ""
    c_version: str = ""
    c_versions: tuple[str, ...] = ()  # "1.2", "3.0"...; only OpenCL 3.0 drivers list them
    is_gpu: bool = True
    extensions: frozenset[str] = frozenset()
    compute_units: int = 1
    max_group: int = 1  # work-items in a group, also along its first axis alone
    local_bytes: int = 0
    local_is_real: bool = False  # False where local memory is only cached global memory
    max_alloc: int = 128 << 20
    global_bytes: int = 128 << 20
    alignment: int = 128  # bytes, for the start of a sub-buffer
    unified: bool = False  # the device works in the host's RAM
    image_1d_texels: int = 0  # of an image1d_buffer; 0 without images
    image_2d_size: tuple[int, int] = (0, 0)  # width, height
    svm: int = 0  # SVM_COARSE | SVM_FINE
    cuda_capability: tuple[int, int] = (0, 0)

    @classmethod
    def from_device(cls, device: Any) -> "Profile":
        """The profile of a `pyopencl.Device`."""
        import pyopencl as cl

        def ask(query: str, default: Any) -> Any:
            """Drivers refuse the queries of later OpenCL versions and of other vendors."""
            try:
                return getattr(device, query)
            except (cl.Error, AttributeError):
                return default

        extensions = frozenset(device.extensions.split())
        listed = [entry.version for entry in ask("opencl_c_all_versions", [])]
        images = bool(device.image_support)
        cuda = "cl_nv_device_attribute_query" in extensions
        return cls(
            platform=device.platform.name,
            platform_version=device.platform.version,
            name=device.name,
            maker=device.vendor,
            version=device.version,
            driver=device.driver_version,
            c_version=device.opencl_c_version,
            c_versions=tuple(f"{version >> 22}.{version >> 12 & 0x3FF}" for version in listed),
            is_gpu=bool(device.type & cl.device_type.GPU),
            extensions=extensions,
            compute_units=device.max_compute_units,
            max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_bytes=device.local_mem_size,
            local_is_real=device.local_mem_type == cl.device_local_mem_type.LOCAL,
            max_alloc=device.max_mem_alloc_size,
            global_bytes=device.global_mem_size,
            alignment=device.mem_base_addr_align // 8,
            unified=bool(ask("host_unified_memory", False)),
            image_1d_texels=ask("image_max_buffer_size", 0) if images else 0,
            image_2d_size=(device.image2d_max_width, device.image2d_max_height) if images else (0, 0),
            svm=ask("svm_capabilities", 0) & (SVM_COARSE | SVM_FINE),
            cuda_capability=(device.compute_capability_major_nv, device.compute_capability_minor_nv)
            if cuda
            else (0, 0),
        )

    @property
    def vendor(self) -> str:
        """Who designed the GPU: a key of VENDORS, or "unknown"; "cpu" for any processor."""
        if not self.is_gpu:
            return "cpu"
        for text in (self.name, self.maker, self.platform, self.driver):
            for vendor, pattern in VENDORS.items():
                if re.search(pattern, text, re.IGNORECASE):
                    return vendor
        return "unknown"

    @property
    def layered(self) -> bool:
        """Whether OpenCL comes from Mesa or from a translation to Vulkan, and not from the GPU's vendor."""
        return self.platform in LAYERED_PLATFORMS

    @property
    def family(self) -> str:
        """The kernels that suit it: "adreno", "mali", "generic" or "cpu"."""
        if not self.is_gpu:
            return "cpu"
        own_platform = VENDOR_PLATFORMS.get(self.vendor)
        on_own_driver = own_platform is not None and (self.platform or own_platform).startswith(own_platform)
        return self.vendor if on_own_driver else "generic"

    @property
    def model(self) -> str:
        """An Adreno's or a Mali's number, such as "740", "642L" or "G715"; "" where no string gives one."""
        if self.vendor == "adreno":
            found = re.search(r"(?:Adreno ?\(TM\) |\bFD)(\d{3}[A-Z]?|X\d-\d+)", f"{self.name}|{self.version}")
            return found[1] if found else ""
        if self.vendor == "mali" and (found := re.search(r"(?:Mali|Immortalis)-([A-Z0-9]+)", self.name)):
            return MALI_CODE_NAMES.get(found[1], found[1])
        return ""

    @property
    def generation(self) -> str:
        """Such as "7xx" for an Adreno, or a key of MALI_GENERATIONS; "" where unknown."""
        if self.vendor == "adreno" and self.model:
            return self.model[:2] if self.model.startswith("X") else f"{self.model[0]}xx"
        return next((name for name, models in MALI_GENERATIONS.items() if re.fullmatch(models, self.model)), "")

    @property
    def title(self) -> str:
        """A short name for people, such as "Adreno 740"."""
        if self.vendor == "adreno":
            return f"Adreno {self.model}".strip()
        return f"Mali-{self.model}" if self.model else " ".join(self.name.split())

    @property
    def compiler(self) -> str:
        """Qualcomm's compiler ("E031.41.03.62") or Arm's release ("r54p3"); for others, the driver's version."""
        if self.family == "adreno":
            found = re.search(r"Compiler (\S+)", self.driver)
        elif self.family == "mali":
            found = re.search(r"\bv\d+\.([a-z]\d+p\d+)", f"{self.version} {self.platform_version}")
        else:
            return self.driver.strip()
        return found[1] if found else ""

    @property
    def faults(self) -> frozenset[str]:
        """The keys of ADRENO_FAULTS that this compiler has."""
        known = ADRENO_FAULTS if self.family == "adreno" else {}
        return frozenset(fault for fault, versions in known.items() if re.match(versions, self.compiler))

    @property
    def standards(self) -> tuple[str, ...]:
        """The values that -cl-std takes, oldest first.

        The list wins over the version string: a Mali-G715 says "OpenCL C 1.2", takes 3.0 and refuses 2.0.
        """
        if self.c_versions:
            return tuple(f"CL{version}" for version in sorted(set(self.c_versions)) if version != "1.0")
        found = re.search(r"OpenCL C (\d\.\d)", self.c_version)
        newest = found[1] if found else "1.2"
        implied = [version for version in ("1.1", "1.2") if version < newest]  # 3.0 does not imply 2.0
        return tuple(f"CL{version}" for version in [*implied, newest])

    @property
    def dots(self) -> tuple[str, ...]:
        """The packed int8 dot products on offer, best first. "nvidia" is dp4a by inline PTX."""
        offered = [dot for dot, extension in DOT_EXTENSIONS.items() if extension in self.extensions]
        if self.platform.startswith("NVIDIA") and self.cuda_capability >= (6, 1):
            offered.append("nvidia")
        return tuple(offered)

    @property
    def shares_ram(self) -> bool:
        """Whether buffers come out of the host's RAM. A phone's GPU has no other, whatever its driver answers."""
        return self.unified or self.vendor in ("cpu", "adreno", "mali", "powervr", "xclipse")

    @property
    def memory_strategies(self) -> tuple[str, ...]:
        """How to fill buffers, best first. A discrete GPU would read host-visible memory across the bus."""
        if not self.shares_ram:
            return ("copy",)
        return ("mapped", "svm", "copy") if self.svm else ("mapped", "copy")

    @property
    def key(self) -> str:
        """A file name that changes with the device or its driver, for caches.

        Mali's build shows only in the versions and Adreno's compiler only in the driver string. PoCL gives different
        processors one name, so a CPU's features count too.
        """
        parts = [self.platform, self.platform_version, self.name, self.version, self.driver]
        parts += [] if self.is_gpu else sorted(cpu.features())
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]
