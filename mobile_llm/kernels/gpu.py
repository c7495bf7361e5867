"""Kernel configs that run as work-groups, a program for each kernel: the generic family, which vendors refine."""

from dataclasses import dataclass, replace
from typing import Any, Self

from mobile_llm.device.profile import Profile
from mobile_llm.kernels import abi
from mobile_llm.kernels.config import (
    FEW_TOKENS,
    KernelConfig,
    MatrixShape,
    largest_divisor,
    power_of_two_below,
)
from mobile_llm.kernels.source import Kernel
from mobile_llm.weights.quants.layout import BLOCK, Layout

Change = dict[str, Any]  # new values for fields of a config
Axis = list[Change]

LARGEST_BUFFER = 1 << 30  # kernels index with 32 bits
LANE_TOKENS = 8  # the most of a decode step that a lane has registers for
PAIR_TABLE_BYTES = 1024
STANDARDS = {"khr": "CL3.0", "qcom": "CL2.0"}  # that a dot product is built with


def axis(field: str, *values: int | str) -> Axis:
    return [{field: value} for value in values]


@dataclass(frozen=True, kw_only=True)
class GPUConfig(KernelConfig):
    family: str = "generic"
    dot: str = "float"
    options: str = ""
    has_half: bool  # cl_khr_fp16, on the GPUs whose families use it
    byte_floats: bool = False  # a byte becomes a float, and a float's byte is packed, in one instruction
    has_fma: bool = False  # where it is emulated, `mad` is far faster
    local_bytes: int
    most_lanes: int  # that any group may have
    image_line: int = 0  # bytes in a line of a two-dimensional image; 0 where images have one dimension

    # What tuning may change.
    memory: str  # one of Profile.memory_strategies; images need buffers under them, and take "svm" as "mapped"
    image: bool = False  # matrices are read through the texture unit
    group: int  # lanes of a decode kernel's group
    decode_rows: int = 4  # of a lane
    busy_lanes: int  # that fill the device; columns are sliced until a matrix has this many
    prefill_group: int = 128
    polling: bool = False  # the host stays awake while it waits
    flush_every: int = 0  # launches; 0 flushes only the first few and the last

    # What a family or a device fixes.
    without_images: bool = False  # it stands by for a driver that refuses them
    few_rows: int = 2  # of a lane, for 2 to 16 tokens
    float_tokens: int = 4  # of a lane in prefill, against weights that are floats
    span_slices: int = 4  # lanes that share a row or a token when it is rounded to int8
    widened_bytes: int = 56 << 20  # the most scratch memory for widened weights
    decode_blocks: int = 2  # that Adreno's kernel writes out for one token
    most_slices: int = 16
    loads_ahead: int = 4  # of attention, which hide the time that each takes
    vector: int = 4
    tile_rows: int = 32
    lanes: int = 32
    chunk: int = 256
    split: int = 128
    most_splits: int = 32
    in_groups: bool = True

    @classmethod
    def fitting(cls, profile: Profile, **fields: Any) -> Self:
        """The float form, within a device's limits."""
        desktop = {
            "loads_ahead": 8,
            "span_slices": 16,
            "widened_bytes": 256 << 20,
            "decode_blocks": 8,
            "chunk": 512,
            "most_splits": min(max(32, 4 * profile.compute_units), 512),
        }
        config = cls(
            has_half=profile.vendor in ("adreno", "mali") and "cl_khr_fp16" in profile.extensions,
            local_bytes=min(profile.local_bytes, 32768),
            most_lanes=power_of_two_below(min(profile.max_group, profile.local_bytes // 128)),
            memory=profile.memory_strategies[0],
            busy_lanes=_busy_lanes(profile),
            **(fields if profile.shares_ram else fields | desktop),
        )
        return replace(config, has_fma=config.has_fma or profile.vendor == "nvidia").within(config.most_lanes)

    def within(self, limit: int) -> Self:
        """With no group of more than `limit` lanes."""
        most = power_of_two_below(min(limit, self.most_lanes))
        group, prefill_group, lanes = (min(most, size) for size in (self.group, self.prefill_group, self.lanes))
        return replace(self, most_lanes=most, group=group, prefill_group=prefill_group, lanes=lanes)

    @property
    def settings(self) -> str:
        """All that tuning can change, in a line."""
        tile = self.prefill_shape()
        return (
            f"{self.memory} {'image' if self.image else 'buffer'} group={self.group} rows={self.decode_rows} "
            f"busy={self.busy_lanes} prefill={self.prefill_group}x{tile.vector}x{tile.tokens} "
            f"flush={self.flush_every} {'polling' if self.polling else 'blocking'}"
        )

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        """What is worth timing, the likeliest gain first."""
        busy = _busy_lanes(profile)
        return [
            axis("busy_lanes", busy // 4, busy, busy * 4, *[busy // 2, busy * 2] * thorough),
            axis("group", 64, 128, 256, *[32] * thorough),
            axis("polling", False, True),
            axis("memory", *profile.memory_strategies),
            axis("decode_rows", 2, 4),
            axis("prefill_group", 64, 128, 256),
        ]

    @property
    def label(self) -> str:
        return f"{self.family} ({self.dot}{', buffers' * self.without_images})"

    @property
    def folders(self) -> tuple[str, ...]:
        """Where templates are looked for, before those that the CPU shares."""
        return ("gpu/",)

    @property
    def primitives(self) -> tuple[str, ...]:
        return ("gpu/primitives.cl", *["gpu/ptx.cl"] * (self.dot == "nvidia"))

    @property
    def signed_dot(self) -> bool:
        """Whether dot_word reads its quants as signed."""
        return self.dot not in ("float", "nvidia")

    @property
    def lookup(self) -> str:
        """How a quant that is an index finds its value: see gpu/unpack.cl."""
        if self.dot == "nvidia":
            return "permute"
        return "pairs" if self.local_bytes >= 16 * PAIR_TABLE_BYTES else "select"

    @property
    def constants(self) -> dict[str, int | str]:
        """For every template."""
        return {
            "DOT": self.dot,
            "SIGNED_DOT": self.signed_dot,
            "HAS_FMA": self.has_fma,
            "HAS_HALF": self.has_half,
            "LOOKUP": self.lookup,
            "IMAGE": self.image,
            "IMAGE_LINE": self.image_line,
        }

    @property
    def images(self) -> tuple[str, ...]:
        return ("weights",) if self.image else ()

    def lanes_for(self, items: int) -> int:
        return power_of_two_below(min(self.most_lanes, 256, max(self.lanes, 2 * items - 1)))

    def program(self, kernel: Kernel) -> str:
        return kernel.text

    def matrix_shape(
        self, layouts: list[Layout], rows: int, cols: int, bucket: int, gated: bool = False
    ) -> MatrixShape:
        """Of a matvec kernel. A `gated` one quantises its results, so its groups have at least a block of rows."""
        steps = min(layout.steps(cols) for layout in layouts)
        most = min(self.most_slices, self.group * self.decode_rows // BLOCK, self.most_lanes * self.few_rows // BLOCK)
        slices = power_of_two_below(min(self.busy_lanes * 4 // rows, steps, most))
        if bucket == 1:
            return MatrixShape(self.decode_rows, self.group, self.group // slices * self.decode_rows, slices)
        lanes = max(min(self.most_lanes, 128), slices * BLOCK // self.few_rows * gated)
        group_rows = lanes // slices * self.few_rows
        room = (self.local_bytes - 2 * PAIR_TABLE_BYTES * (self.lookup == "pairs")) // (
            4 * group_rows * (slices + gated)
        )
        tokens = power_of_two_below(min(room, LANE_TOKENS // 4 if self.dot == "float" else LANE_TOKENS))
        return MatrixShape(self.few_rows, lanes, group_rows, slices, tokens)

    def unrolls(self, layouts: tuple[Layout, ...]) -> bool:
        """Whether the kernel for one token writes its blocks out."""
        return self.dot != "float"

    def float_shape(self) -> MatrixShape:
        """Of matmul_floats.cl. The more tokens a group takes, the less often weights are read."""
        token_lanes = power_of_two_below(min(64 // self.float_tokens, self.prefill_group // 16))
        rows = self.prefill_group // token_lanes * 4
        return MatrixShape(4, self.prefill_group, rows, tokens=self.float_tokens, token_lanes=token_lanes)

    def prefill_shape(self) -> MatrixShape:
        """Of matmul.cl. A group's tokens are `tokens` times `token_lanes`."""
        token_lanes = power_of_two_below(min(8, self.prefill_group // 8))
        return MatrixShape(
            4, self.prefill_group, self.prefill_group // token_lanes * 4, tokens=8, token_lanes=token_lanes
        )

    @property
    def token_tile(self) -> int:
        """The tokens whose int8 activations lie together in prefill."""
        return 32

    @property
    def row_tile(self) -> int:
        """The rows whose widened weights lie together. It divides tile_rows."""
        return self.tile_rows

    @property
    def prefill_words(self) -> int:
        """Of a row, that the innermost loop of matmul.cl has written out."""
        return 1 if self.dot == "float" else 8

    def widens(self, layout: Layout, bucket: int) -> bool:
        return self.widening and bucket > FEW_TOKENS and layout.quant is not None

    def input_form(self, layout: Layout, bucket: int) -> int:
        return abi.AS_FLOATS if self.widens(layout, bucket) else super().input_form(layout, bucket)

    def delta_shape(self, key_size: int, value_size: int) -> tuple[int, int, int]:
        slices = largest_divisor(key_size, min(self.lanes, key_size // 4))
        columns = min(max(1, min(self.most_lanes, 64) // slices), -(-value_size // self.vector))
        return slices, columns, key_size // slices


def _busy_lanes(profile: Profile) -> int:
    """A desktop's memory is so far away that it takes four times the lanes to keep it busy."""
    return profile.compute_units * (1024 if profile.shares_ram else 4096)


def for_each_dot(plain: GPUConfig, fast: GPUConfig, profile: Profile, dots: tuple[str, ...]) -> list[GPUConfig]:
    """`fast` with each of these dot products that the device can build, those again without images, then `plain`."""
    configs = []
    for dot in (*dots, "nvidia"):
        standard = STANDARDS.get(dot) if STANDARDS.get(dot) in profile.standards else None
        if dot in profile.dots and (standard or dot != "khr"):
            configs.append(replace(fast, dot=dot, options=f"-cl-std={standard}" if standard else ""))
    if fast.image and "wide_offsets" not in profile.faults:
        configs += [replace(config, image=False, without_images=True) for config in configs]
    return [*configs, plain]
