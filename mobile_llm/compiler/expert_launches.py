"""Lowers a mixture of experts: route, sort the choices by expert, two products on the matrix kernels, and a sum.

Between the first launch and the last there is a row for each choice that a token has made.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from mobile_llm.compiler import gpu_products, products
from mobile_llm.compiler.builder import Builder, float_stride
from mobile_llm.compiler.expert_slots import DOWN, GATE, UP, Fetch, Shelf, expert_layer
from mobile_llm.compiler.ops import rowwise
from mobile_llm.compiler.program import Argument, Buffer, Role
from mobile_llm.compiler.tiles import NO_END, Tiles
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import cpu_products, library, widening
from mobile_llm.kernels.abi import AS_FLOATS, AS_Q8, Q8_WORDS, TILE_FIRST, TILE_SOURCE, TILE_WORDS
from mobile_llm.kernels.baseline import BaselineConfig
from mobile_llm.kernels.config import FEW_TOKENS, round_up
from mobile_llm.kernels.cpu import CPUConfig
from mobile_llm.weights.quants.layout import LONGEST_STEP, Layout, layout_of

if TYPE_CHECKING:
    from mobile_llm.compiler.ops.experts import Experts

LEAST_TOTAL = 2.0**-14  # that the chosen experts' probabilities are divided by, as in llama.cpp
MIXED_SIZE = 512  # values of a group of mix_experts
SPARE_ROWS = 8  # kernels read on past a tile's last row, to a whole number of the tokens that they take together


class Rows(NamedTuple):
    """A value in the forms that its users want."""

    floats: Buffer
    stride: int
    q8: Buffer
    step: int = 1  # as in Tiles


class Lowering:
    """Of one layer in one bucket."""

    def __init__(self, b: Builder, op: "Experts") -> None:
        self.b, self.op, self.layer = b, op, expert_layer(b, op)
        self.layouts = [layout_of(tensor.type) for tensor in op.tensors]
        self.plain = isinstance(b.config, BaselineConfig)
        self.sorted = b.tokens > 1 and not self.plain
        self.align = widening.TILE_TOKENS if any(map(self._widens, self.layouts)) else 1
        made = b.tokens * op.used
        self.rows = round_up(made + min(made, op.count) * (self.align - 1), SPARE_ROWS) + SPARE_ROWS
        self.q8_rows = 1 if b.tokens == 1 else self.rows
        self.choices = self._buffer("choices", "output", 4 * TILE_WORDS * made)
        self.weights = self._buffer("weights", "floats", 4 * made)
        self.sources = self._buffer("sources", "floats", 4 * self.rows)

    def lower(self) -> None:
        b, op = self.b, self.op
        self._route()
        tiles = self._tiles()
        x = self._inputs(tiles)
        first_product = len(b.launches)
        hidden = self._gated(x, tiles)
        results = self._rows("results", op.width, AS_FLOATS)
        onward = replace(tiles, source_word=TILE_FIRST, source_step=hidden.step)
        for shelf in self.layer.of(DOWN):
            self._product([shelf], hidden, results, onward, AS_FLOATS)
        if b.graph.cached_experts is not None:
            b.program.fetches.append(Fetch(self.layer, tiles.buffer, tiles.count, b.launches[first_product:]))
        sizes = {"WIDTH": op.width, "SIZE": MIXED_SIZE, "USED": op.used, "SORTED": self.sorted}
        out, across = b.new_floats(op), -(-op.width // MIXED_SIZE)
        arguments: list[Argument] = [self.choices, self.weights, results.floats, results.stride, out.buffer, out.stride]
        b.launch(library.kernel(b.config, "mix_experts", **sizes), arguments, lambda n: (across, n.tokens, 1))

    def _route(self) -> None:
        b, op = self.b, self.op
        rule = {"SIGMOID": op.gating == "sigmoid", "BIAS": op.bias is not None, "NORMALISED": op.normalised}
        lanes = b.config.lanes_for(op.count)
        kernel = library.kernel(b.config, "route", lanes, COUNT=op.count, USED=op.used, LEAST_TOTAL=LEAST_TOTAL, **rule)
        arguments = [*b.floats(op.logits), b.constant(op.bias), b.constant(op.scales), op.stored]
        b.launch(kernel, [*arguments, self.choices, self.weights], lambda n: (1, n.tokens, 1))

    def _tiles(self) -> Tiles:
        """The choices themselves, unless they are sorted."""
        b, count, used = self.b, self.op.count, self.op.used
        if not self.sorted:
            return Tiles(self.choices, lambda tokens: tokens * used, self.q8_rows, used, TILE_SOURCE)
        most = self._most_rows()

        def launched(tokens: int) -> int:
            """Each expert may leave one tile ragged."""
            return min(tokens * used, count + tokens * used // most)

        tiles = self._buffer("tiles", "output", 4 * TILE_WORDS * launched(b.tokens))
        sizes = {"COUNT": count, "USED": used, "MOST_ROWS": most, "ALIGN": self.align}
        kernel = library.kernel(b.config, "sort_choices", b.config.lanes_for(count), **sizes)
        b.launch(kernel, [b.program.step, self.choices, self.sources, tiles], lambda n: (1, 1, 1))
        return Tiles(tiles, launched, self.q8_rows, used, TILE_SOURCE)

    def _most_rows(self) -> int:
        b, op = self.b, self.op
        if isinstance(b.config, CPUConfig):
            return cpu_products.group_shape(b.config, b.tokens)[1]
        gated = [[gate.piece, up.piece] for gate, up in zip(self.layer.of(GATE), self.layer.of(UP), strict=True)]
        launches = [(parts, op.width) for parts in gated]
        launches += [([shelf.piece], op.down.cols) for shelf in self.layer.of(DOWN)]
        return min(gpu_products.routed_shape(b, parts, cols, op.used).tokens for parts, cols in launches)

    def _inputs(self, tiles: Tiles) -> Rows:
        """The input of the gates and the ups, with a row for each choice if those are sorted."""
        b, x, layouts = self.b, self.op.x, self.layouts[:DOWN]
        forms = self._forms(layouts)
        if forms == AS_FLOATS | AS_Q8 and b.config.in_groups:
            raise DeviceError("its experts' gates and ups must both be quantised, or neither")
        missing = forms & AS_Q8 if x not in b.bucket.q8 else 0
        if forms & AS_FLOATS and b.bucket.floats[x].at:
            missing |= AS_FLOATS
        if missing:
            rowwise.convert(b, x, x, missing)
        floats, _, stride = b.floats(x if forms & AS_FLOATS else None)
        assert isinstance(floats, Buffer) and isinstance(stride, int)
        own = Rows(floats, stride, b.bucket.q8[x] if forms & AS_Q8 else b.nothing)
        if not self.sorted:
            return own
        rows = self._rows("inputs", x.width, self._forms([each for each in layouts if not self._widens(each)]))
        if rows.floats is not b.nothing:
            self._spread(own.floats, rows.floats, 1, -(-x.width // 4), (stride // 4, 0), (rows.stride // 4, 0))
        if rows.q8 is not b.nothing:
            run = Q8_WORDS // 4
            steps = (run, run * b.config.q8_tokens(b.tokens)), (run, run * self.rows)
            self._spread(own.q8, rows.q8, x.width // 32, run, *steps)
        if any(map(self._widens, layouts)):
            return rows._replace(q8=self._spans("input spans", own, x.width, tiles, self.sources))
        return rows

    def _spread(self, x: Buffer, rows: Buffer, runs: int, run: int, *steps: tuple[int, int]) -> None:
        """`steps` are those to the next token and to the next run, in x and in the rows."""
        config = self.b.config
        kernel = library.kernel(
            config, "spread_rows", config.lanes_for(runs * run), RUNS=runs, RUN=run, USED=self.op.used
        )
        self.b.launch(kernel, [self.choices, x, *steps[0], rows, *steps[1]], lambda n: (1, n.tokens, 1))

    def _gated(self, x: Rows, tiles: Tiles) -> Rows:
        b, op, width = self.b, self.op, self.op.down.cols
        forms = self._forms(self.layouts[DOWN:])
        hidden = self._rows("hidden", width, forms)
        if not self.plain:
            for pair in zip(self.layer.of(GATE), self.layer.of(UP), strict=True):
                self._product(list(pair), x, hidden, replace(tiles, result_step=hidden.step), forms, op.activation)
            if self._widens(self.layouts[DOWN]):
                return hidden._replace(q8=self._spans("hidden spans", hidden, width, tiles))
            return hidden
        gate, up = self._rows("gate", width, forms), self._rows("up", width, forms)
        for matrix, result in ((GATE, gate), (UP, up)):
            for shelf in self.layer.of(matrix):
                self._product([shelf], x, result, tiles, forms)
        kernel, across = rowwise.gate_kernel(b.config, width, op.activation, forms), -(-width // rowwise.GATE_SIZE)
        arguments: list[Argument] = [up.floats, 0, up.stride, gate.floats, 0, gate.stride, *hidden[:3], 0]
        b.launch(kernel, arguments, lambda n: (across, tiles.count(n.tokens), 1))
        return hidden

    def _product(
        self, shelves: list[Shelf], x: Rows, result: Rows, tiles: Tiles, forms: int, activation: str | None = None
    ) -> None:
        b, slots, cols = self.b, shelves[0].slots, self.op.tensors[shelves[0].matrix].cols
        end = slots.stop if slots.stop < self.layer.slots else NO_END
        tiles = replace(tiles, first_slot=slots.start, end_slot=end, slot_rows=shelves[0].slot_rows)
        parts = [shelf.piece for shelf in shelves]
        outputs: list[Argument] = [*result[:3], self.q8_rows]
        if b.config.in_groups:
            inputs = (x.floats, x.stride) if x.q8 is b.nothing else (x.q8, self.q8_rows)
            gpu_products.routed(b, parts, cols, inputs, outputs, tiles, forms=forms, activation=activation)
        else:
            products.launch(b, parts, cols, [*x[:3]], outputs, forms=forms, activation=activation, tiles=tiles)

    def _spans(self, name: str, x: Rows, cols: int, tiles: Tiles, sources: Buffer | None = None) -> Buffer:
        spans = self._buffer(name, "q8", widening.spans_bytes(cols, self.rows))
        products.quantize_tiles(self.b, [x.floats, x.stride], cols, spans, tiles, sources)
        return spans

    def _widens(self, layout: Layout) -> bool:
        """A GPU would widen each expert for only a few tokens, so it keeps to the exact kernels."""
        return isinstance(self.b.config, CPUConfig) and self.b.config.widens(layout, self.b.tokens)

    def _forms(self, layouts: list[Layout]) -> int:
        config, tokens = self.b.config, self.b.tokens
        return sum(
            {config.input_form(each, min(tokens, FEW_TOKENS) if config.in_groups else tokens) for each in layouts}
        )

    def _rows(self, name: str, width: int, forms: int) -> Rows:
        stride, blocks, floats = float_stride(width), round_up(width, LONGEST_STEP) // 32, self.b.nothing
        if forms & AS_FLOATS:
            floats = self._buffer((name, width), "floats", 4 * stride * self.rows)
        if not forms & AS_Q8:
            return Rows(floats, stride, self.b.nothing)
        q8 = self._buffer((name, width), "q8", 4 * Q8_WORDS * blocks * self.rows)
        return Rows(floats, stride, q8, blocks if self.b.tokens == 1 else 1)

    def _buffer(self, name: object, role: Role, nbytes: int) -> Buffer:
        """All layers share it, but nothing else does, since streaming runs the products more than once."""
        return self.b.once(("experts", name, role, nbytes), lambda: self.b.buffer(role, nbytes))
