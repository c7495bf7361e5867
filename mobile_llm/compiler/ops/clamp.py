"""Bounds on values, as Gemma 4's vision encoder has around its products."""

from functools import cached_property

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels import library


@node
class Clamp(Op):
    """min(max(x, low), high)."""

    x: Op
    low: float
    high: float

    @cached_property
    def width(self) -> int:
        return self.x.width

    def reference(self, run: Evaluation) -> Floats:
        return run[self.x].clip(self.low, self.high)

    def lower(self, b: Builder) -> None:
        forms = b.wanted(self)
        kernel = library.kernel(b.config, "bound", WIDTH=self.width, FORMS=forms)
        arguments = [*b.floats(self.x), float(self.low), float(self.high), *b.result(self, forms)]
        b.launch(kernel, arguments, lambda n: (1, n.tokens, 1))
