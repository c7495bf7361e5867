"""Layout.pack as C. It is traced from the types' functions."""

from dataclasses import dataclass, field
from functools import partialmethod

import numpy as np
from gguf import GGML_QUANT_SIZES

from mobile_llm.weights.quants.blocks import Blocks, Words
from mobile_llm.weights.quants.layout import Layout

PRELUDE = """
typedef unsigned words __attribute__((ext_vector_type(8), aligned(4)));
#define EIGHT(each) (words){each(0), each(1), each(2), each(3), each(4), each(5), each(6), each(7)}
static inline unsigned field(const unsigned char *from, int size) {
    unsigned value = 0;
    __builtin_memcpy(&value, from, size);
    return value;
}
static inline words load(const unsigned char *from, long row_bytes, int size) {
#define LOAD(row) field(from + row * row_bytes, size)
    return EIGHT(LOAD);
}
static inline words look_up(const unsigned *table, words indexes) {
#define LOOK_UP(row) table[indexes[row]]
    return EIGHT(LOOK_UP);
}
"""

# `rows` is a multiple of the tile. `tables` are those that the trace has met.
ENTRY = """
void pack(const unsigned char *raw, unsigned *packed, long rows, const unsigned *const *tables) {{
    for (long first = 0; first < rows; first += 8) {{
        const unsigned char *from = raw + first * {row_bytes};
        unsigned *to = packed + first / {tile} * {tile} * {row_words} + first % {tile};
        for (int step = 0; step < {steps}; step++, from += {step_bytes}, to += {words} * {tile}) {{
{whole}
        }}
{rest}
    }}
}}
"""


@dataclass
class Trace:
    """The statements that pack one step of eight rows."""

    row_bytes: int
    present: int  # bytes of the step that the row has; the others count as zeros
    tables: list[Words]
    lines: list[str] = field(default_factory=list)

    def value(self, expression: str) -> "Value":
        self.lines.append(f"words v{len(self.lines)} = {expression};")
        return Value(self, f"v{len(self.lines) - 1}")

    def load(self, offset: int, size: int) -> "Value":
        size = min(size, self.present - offset)
        return self.value(f"load(from + {offset}, {self.row_bytes}, {size})" if size > 0 else "0")

    def look_up(self, table: Words, index: "Value") -> "Value":
        if not any(table is known for known in self.tables):
            self.tables.append(table)
        number = next(number for number, known in enumerate(self.tables) if known is table)
        return self.value(f"look_up(tables[{number}], {index.name})")


@dataclass(frozen=True)
class Value:
    trace: Trace
    name: str

    def _with(self, operator: str, other: "Value | int") -> "Value":
        return self.trace.value(f"{self.name} {operator} {other.name if isinstance(other, Value) else f'{other}u'}")

    __and__ = partialmethod(_with, "&")
    __or__ = __ror__ = partialmethod(_with, "|")
    __xor__ = partialmethod(_with, "^")
    __lshift__ = partialmethod(_with, "<<")
    __rshift__ = partialmethod(_with, ">>")


@dataclass(frozen=True)
class TracedBlocks(Blocks):
    """One block, whose `raw` holds the place of each of its bytes in the step."""

    trace: Trace

    def fields(self, offset: int, count: int, size: int) -> Words:
        return np.array([[self.trace.load(int(place), size)] for place in self.raw[0, offset::size][:count]])

    def look_up(self, table: Words, indexes: Words) -> Words:
        return np.vectorize(lambda index: self.trace.look_up(table, index), otypes=[object])(indexes)


def pack_source(layout: Layout, cols: int, tile: int) -> tuple[str, list[Words]]:
    """The source of `pack` for rows of `cols` weights, and the tables to call it with."""
    weights, size = GGML_QUANT_SIZES[layout.type]
    row_bytes, step_bytes, row_words = (
        cols // weights * size,
        layout.step // weights * size,
        layout.row_bytes(cols) // 4,
    )
    tables: list[Words] = []

    def statements(present: int, stored: int) -> str:
        trace = Trace(row_bytes, present, tables)
        words = layout.step_words(np.arange(step_bytes)[None], lambda raw: TracedBlocks(raw, trace))[:stored, 0]
        stores = [f"*(words *)(to + {index * tile}) = {word.name};" for index, word in enumerate(words)]
        return "\n".join([*trace.lines, *stores])

    steps, left = divmod(row_bytes, step_bytes)
    sizes = {"row_bytes": row_bytes, "row_words": row_words, "step_bytes": step_bytes, "words": layout.words}
    whole = statements(step_bytes, layout.words)
    rest = statements(left, row_words - steps * layout.words) if left else ""
    return PRELUDE + ENTRY.format(tile=tile, steps=steps, whole=whole, rest=rest, **sizes), tables
