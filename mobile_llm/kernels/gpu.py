"""Variants that run as work-groups, one program for each kernel. Families differ in the fields that they set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mobile_llm.device.profile import Profile
from mobile_llm.kernels.source import CL, Constants, Kernel, defines, iq4_table, read
from mobile_llm.kernels.variant import (
    FEW_TOKENS,
    AttentionShape,
    MatrixShape,
    Variant,
    largest_divisor,
    power_of_two_below,
)
from mobile_llm.weights.quants.layout import Layout

Change = dict[str, Any]  # new values for fields of a variant
Axis = list[Change]


def axis(field: str, *values: int | str) -> Axis:
    return [{field: value} for value in values]


@dataclass(frozen=True, kw_only=True)
class GPUVariant(Variant):
    local_bytes: int
    most_lanes: int  # that any group may have
    image: bool = False  # weights are read through the texture unit
    decode_rows: int = 4  # of a lane
    polling: bool = False  # the host stays awake while it waits
    flush_every: int = 0  # launches; 0 flushes only the first few and the last
    primitives: tuple[Path, ...] = (CL / "gpu/halves.cl", CL / "buffer.cl", CL / "gpu/dot.cl", CL / "lookup.cl")
    mad: str = "mad"
    options: str = ""
    memory: str = "mapped"  # one of Profile.memory_strategies
    group: int = 128  # lanes of a matrix kernel's group
    busy_lanes: int = 4096  # that fill the device; columns are sliced until a matrix has this many
    most_slices: int = 16
    prefill_rows: int = 64  # of a group
    prefill_tokens: int = 4  # of a lane
    queries: int = 8  # that attention keeps sums for in registers
    tile: Path = CL / "gpu/tile.cl"
    vector: int = 4
    tile_rows: int = 32
    lanes: int = 32
    chunk: int = 64
    span: int = 128
    most_splits: int = 32
    store_tokens: int = 1

    @property
    def settings(self) -> str:
        """All that tuning can change, in a line."""
        return (
            f"{self.memory} {'image' if self.image else 'buffer'} group={self.group} rows={self.decode_rows} "
            f"split={self.most_slices}/{self.busy_lanes} prefill={self.prefill_rows}x{self.prefill_tokens} "
            f"flush={self.flush_every} {'polling' if self.polling else 'blocking'}"
        )

    def axes(self, profile: Profile, thorough: bool) -> list[Axis]:
        """What is worth timing, the likeliest gain first."""
        return [
            axis("busy_lanes", self.busy_lanes // 4, self.busy_lanes * 4),
            axis("group", 64, 128, 256),
            axis("memory", *profile.memory_strategies),
        ]

    def program(self, kernel: Kernel) -> str:
        constants: Constants = {
            "VECTOR": kernel.vector,
            "LANES": kernel.lanes,
            "MAD": self.mad,
            f"DOT_{self.dot.upper()}": 1,
        }
        files = (CL / "gpu/prelude.cl", *self.primitives, CL / "common.cl")
        return defines(constants) + iq4_table() + "".join(map(read, files)) + kernel.text

    def matrix_shape(self, layouts: list[Layout], rows: int, cols: int, tier: int) -> MatrixShape:
        if tier > FEW_TOKENS:
            group_rows = min(self.prefill_rows, max(32, self.group * self.vector))
            row_lanes = min(group_rows // self.vector, self.group)
            room = self.local_bytes // (2 * 4 * group_rows)  # tokens, for the sums and the gates
            tokens = self.prefill_tokens
            token_lanes = power_of_two_below(min(self.group // row_lanes, min(tier, room) // tokens))
            return MatrixShape(self.vector, row_lanes * token_lanes, group_rows, 1, tokens, tokens, token_lanes)
        steps = min(layout.steps(cols) for layout in layouts)
        wanted = min(self.busy_lanes * self.vector // rows, self.most_slices, steps, self.group * self.vector // 32)
        slices = power_of_two_below(wanted)
        if tier == 1:
            return MatrixShape(self.vector, self.group, max(32, self.group // slices * self.vector), slices)
        # Half as many rows in a lane leave registers for twice the tokens.
        group_rows = max(32, self.group // slices * 2)
        tokens = power_of_two_below(min(tier, self.local_bytes // (4 * group_rows * (slices + 1))))
        return MatrixShape(2, self.group, group_rows, slices, tokens, tokens)

    def unroll(self, layout: Layout, tier: int) -> int:
        return 2 if tier == 1 else 1

    def attention_shape(self, sharing: int, padded: int, tier: int) -> AttentionShape:
        chunk = max(64, self.lanes * self.vector)
        query_bytes = 4 * (padded + max(padded, self.lanes * self.vector) + chunk + 3)
        queries = min(self.queries, (self.local_bytes - 8 * padded) // query_bytes)
        heads = largest_divisor(sharing, queries)
        tokens = power_of_two_below(queries // heads) if tier > FEW_TOKENS else 1
        return AttentionShape(self.lanes, heads, tokens, chunk, unroll=4, mix_unroll=2)

    def delta_shape(self, key_size: int, value_size: int) -> tuple[int, int, int]:
        slices = largest_divisor(key_size, min(self.lanes, key_size // 4))
        columns = min(max(1, min(self.group, 64) // slices), -(-value_size // self.vector))
        return slices, columns, key_size // slices
