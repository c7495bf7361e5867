"""Kernel configs that run as work-groups, a program for each kernel: the generic family, which vendors refine."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mobile_llm.device.profile import Profile
from mobile_llm.kernels import abi
from mobile_llm.kernels.config import (
    FEW_TOKENS,
    AttentionShape,
    KernelConfig,
    MatrixShape,
    largest_divisor,
    power_of_two_below,
)
from mobile_llm.kernels.source import CL, Constants, Kernel, defines, iq4_table, read
from mobile_llm.weights.quants.layout import BLOCK, Layout

Change = dict[str, Any]  # new values for fields of a config
Axis = list[Change]

LARGEST_BUFFER = 1 << 30  # kernels index with 32 bits
MOST_QUERIES = 8  # of an attention group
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
    mad: str = "multiply_add"
    # Compilers for Adreno and Mali inline everything unasked, and Mesa's puts arrays in memory when asked.
    # PoCL must be asked, or it misplaces barriers.
    forced_inline: bool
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
    prefill_tokens: int = 4  # of a lane
    polling: bool = False  # the host stays awake while it waits
    flush_every: int = 0  # launches; 0 flushes only the first few and the last

    # What a family or a device fixes.
    decode_blocks: int = 2  # that are written out
    float_tokens: int = 4  # of a lane in prefill, against weights that are floats
    most_slices: int = 16
    loads_ahead: int = 4  # of attention, which hide the time that each takes
    queries: int = MOST_QUERIES  # that attention keeps sums for in registers
    vector: int = 4
    tile_rows: int = 32
    lanes: int = 32
    chunk: int = 64
    split: int = 128
    most_splits: int = 32
    store_tokens: int = 1
    tile: Path = CL / "gpu/tile.cl"
    in_groups: bool = True

    @classmethod
    def fitting(cls, profile: Profile, **fields: Any) -> Self:
        """The float form, within a device's limits."""
        desktop = {"loads_ahead": 8, "decode_blocks": 8, "most_splits": min(max(32, 4 * profile.compute_units), 512)}
        config = cls(
            forced_inline=profile.vendor not in ("adreno", "mali"),
            local_bytes=min(profile.local_bytes, 32768),
            most_lanes=power_of_two_below(min(profile.max_group, profile.local_bytes // 128)),
            memory=profile.memory_strategies[0],
            busy_lanes=_busy_lanes(profile),
            **(fields if profile.shares_ram else fields | desktop),
        )
        return replace(config, mad="fma" if profile.vendor == "nvidia" else config.mad).within(config.most_lanes)

    def within(self, limit: int) -> Self:
        """With no group of more than `limit` lanes."""
        most = power_of_two_below(min(limit, self.most_lanes))
        group, prefill_group, lanes = (min(most, size) for size in (self.group, self.prefill_group, self.lanes))
        return replace(self, most_lanes=most, group=group, prefill_group=prefill_group, lanes=lanes)

    @property
    def settings(self) -> str:
        """All that tuning can change, in a line."""
        return (
            f"{self.memory} {'image' if self.image else 'buffer'} group={self.group} rows={self.decode_rows} "
            f"busy={self.busy_lanes} prefill={self.prefill_group}x{self.prefill_tokens} "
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
    def pair_table(self) -> bool:
        """Whether IQ4 is looked up in local memory, two weights at a time."""
        return self.dot not in ("float", "nvidia") and self.local_bytes >= 16 * PAIR_TABLE_BYTES

    @property
    def images(self) -> tuple[str, ...]:
        return ("weights",) if self.image else ()

    def lanes_for(self, items: int) -> int:
        return power_of_two_below(min(self.most_lanes, 256, max(self.lanes, 2 * items - 1)))

    def primitives(self) -> list[Path]:
        """The family's own files. One named halves.cl or image.cl stands in for the shared way."""
        return []

    def stages(self, bucket: int) -> bool:
        """Whether the tile copies activations into local memory."""
        return False

    def tile_for(self, layout: Layout, bucket: int) -> Path:
        return CL / "gpu/float_tile.cl" if self.dot == "float" else self.tile

    def program(self, kernel: Kernel) -> str:
        constants: Constants = {
            "VECTOR": kernel.vector,
            "LANES": kernel.lanes,
            "MAD": self.mad,
            "FORCED_INLINE": self.forced_inline,
            "IMAGE_LINE": self.image_line,
            f"DOT_{self.dot.upper()}": 1,
        }
        # The other kernels do not change with the way that weights are read, and so need no new build.
        own = [path for path in self.primitives() if path.name != "image.cl" or "WEIGHTS" in kernel.text]
        shared = {"halves.cl": "gpu/halves.cl", "image.cl": "buffer.cl"}
        files = [CL / file for name, file in shared.items() if name not in (path.name for path in own)]
        products = [CL / "gpu/nvidia.cl"] * (self.dot == "nvidia") + [CL / "common.cl", CL / "gpu/dot.cl"]
        lookup = [CL / "lookup.cl"] * (self.dot != "nvidia")
        parts = map(read, [CL / "gpu/prelude.cl", *own, *files, *products, *lookup])
        return defines(abi.MACROS) + defines(constants) + iq4_table() + "".join(parts) + kernel.text

    def matrix_prologue(self, layouts: tuple[Layout, ...], bucket: int) -> str:
        table = self.pair_table and any(layout.quant and layout.quant.lookup for layout in layouts)
        staged = self.stages(bucket) and layouts[0].quant is not None
        return defines({"PAIR_TABLE": table, "STAGED": staged}) + read(CL / "gpu/on_chip.cl")

    def tile_source(self, layout: Layout, bucket: int) -> str:
        return read(CL / "gpu/block.cl") + read(self.tile_for(layout, bucket))

    def matrix_shape(self, layouts: list[Layout], rows: int, cols: int, bucket: int) -> MatrixShape:
        if bucket > FEW_TOKENS:
            return self._prefill_shape(layouts[0], rows)
        steps = min(layout.steps(cols) for layout in layouts)
        slices = power_of_two_below(min(self.busy_lanes * 4 // rows, self.most_slices, steps, self.group // 8))
        if bucket == 1:
            group_rows = max(BLOCK, self.group // slices * self.decode_rows)
            return MatrixShape(self.decode_rows, self.group, group_rows, slices)
        # Half as many rows in a lane leave registers for twice the tokens.
        lanes = min(max(min(self.group, 128), slices * BLOCK // 2), self.most_lanes)
        group_rows = max(BLOCK, lanes // slices * 2)
        room = (self.local_bytes - PAIR_TABLE_BYTES * self.pair_table - 16) // (4 * group_rows * (slices + 1))
        tokens = power_of_two_below(min(bucket, room, self.float_tokens // 2 if self.dot == "float" else LANE_TOKENS))
        return MatrixShape(2, lanes, group_rows, slices, tokens, tokens)

    def prefill_tile(self, layout: Layout) -> tuple[int, int]:
        """The rows and tokens of a lane."""
        if layout.quant is None:
            return 4, self.float_tokens
        return 4, self.float_tokens // 2 if self.dot == "float" else self.prefill_tokens

    def _prefill_shape(self, layout: Layout, rows: int) -> MatrixShape:
        """The more tokens a group takes, the less often weights are read; 16 lanes side by side keep the reads wide."""
        vector, tokens = self.prefill_tile(layout)
        if rows < 2048:  # too few lanes would have work
            tokens = min(tokens, 8)
        token_lanes = power_of_two_below(min(self.chunk // tokens, self.prefill_group // 16))
        group_rows = self.prefill_group // token_lanes * vector
        return MatrixShape(vector, self.prefill_group, group_rows, 1, tokens, tokens, token_lanes)

    def unroll(self, layout: Layout, bucket: int) -> int:
        return min(self.decode_blocks, layout.step // BLOCK) if bucket == 1 and self.dot != "float" else 1

    def attention_shape(self, sharing: int, padded: int, bucket: int) -> AttentionShape:
        chunk = max(64, self.lanes * self.vector)
        query_bytes = 4 * (padded + max(padded, self.lanes * self.vector) + chunk + 3)
        queries = min(MOST_QUERIES, (self.local_bytes - 8 * padded) // query_bytes)
        if queries > self.queries:  # two passes pad an odd number
            queries -= queries % 2
        heads = largest_divisor(sharing, queries)
        tokens = power_of_two_below(queries // heads) if bucket > FEW_TOKENS else 1
        passes = -(-heads * tokens // self.queries)
        return AttentionShape(self.lanes, heads, tokens, chunk, self.loads_ahead, self.loads_ahead, passes)

    def delta_shape(self, key_size: int, value_size: int) -> tuple[int, int, int]:
        slices = largest_divisor(key_size, min(self.lanes, key_size // 4))
        columns = min(max(1, min(self.most_lanes, 64) // slices), -(-value_size // self.vector))
        return slices, columns, key_size // slices


def _busy_lanes(profile: Profile) -> int:
    """A desktop's memory is so far away that it takes four times the lanes to keep it busy."""
    return profile.compute_units * (1024 if profile.shares_ram else 4096)


def for_each_dot(plain: GPUConfig, fast: GPUConfig, profile: Profile, dots: tuple[str, ...]) -> list[GPUConfig]:
    """`fast` with each of these dot products that the device can build, then `plain`."""
    configs = []
    for dot in (*dots, "nvidia"):
        standard = STANDARDS.get(dot) if STANDARDS.get(dot) in profile.standards else None
        if dot in profile.dots and (standard or dot != "khr"):
            configs.append(replace(fast, dot=dot, options=f"-cl-std={standard}" if standard else ""))
    return [*configs, plain]
