"""What steps cost, as measured while they run."""

from collections import deque
from statistics import median, median_low

import numpy as np

from mobile_llm.compiler.ops import Experts
from mobile_llm.graph import Graph
from mobile_llm.kernels.config import FEW_TOKENS

EXTRA_TOKEN_COST = 0.15  # in steps, until measured
STREAMED_TOKEN_COST = 0.5  # the same, where a further token's experts may have to come from storage
AGEING_STEPS = 128  # one measurement of each cost is forgotten this often, so that a bad patch rules nothing out
FRESH_STEPS = 32  # after so many larger steps, one of a single token is measured again, since the others refer to it
SPEED_UP = 0.7  # a larger step that takes less than this shows that the single ones were timed in a bad patch
SIZES = range(2, FEW_TOKENS + 1)


class Costs:
    """The time of a step of each size, in steps of one token. Medians, since a phone is never quiet."""

    def __init__(self, graph: Graph | None = None) -> None:
        mixture = graph if graph and any(isinstance(op, Experts) for op in graph.ops) else None
        extra = STREAMED_TOKEN_COST if mixture and mixture.cached_experts is not None else EXTRA_TOKEN_COST
        self._prior = {1: 1.0} | {
            size: (mixture.relative_step_bytes(size) if mixture else 1.0) + extra * (size - 1) for size in SIZES
        }
        self._single: deque[float] = deque(maxlen=5)
        self._ratios: dict[int, deque[float]] = {size: deque(maxlen=5) for size in SIZES}
        self._steps = self._since_single = 0
        self.seconds = 0.0  # of a step of one token; 0 until there has been one
        self._estimate()

    @property
    def known(self) -> bool:
        return len(self._single) > 1 and self._since_single < FRESH_STEPS

    def record(self, size: int, seconds: float) -> None:
        self._steps += 1
        self._since_single = 0 if size == 1 else self._since_single + 1
        if size == 1:
            self._single.append(max(seconds, 1e-9))
            self.seconds = median(self._single)
        elif seconds < self.seconds * SPEED_UP:
            self.seconds = seconds / self.of[size]
            self._single = deque([self.seconds], maxlen=5)
        elif self.seconds:
            self._ratios[size].append(max(1.0, seconds / max(self.seconds, self._single[-1])))
            self._estimate()
        if self._steps % AGEING_STEPS == 0:
            for ratios in filter(None, self._ratios.values()):
                ratios.popleft()
            self._estimate()

    def _estimate(self) -> None:
        """Kernels take tokens in tiles, so each size has its own cost. The prior, scaled, fills the gaps between them.

        A size that looks dear is not tried again, so one reading cannot raise it above the prior, or a larger size.
        """
        measured = {1: 1.0} | {
            size: median_low([*ratios, self._prior[size]] if len(ratios) < 3 else ratios)
            for size, ratios in self._ratios.items()
            if ratios
        }
        scales = np.interp(list(self._prior), list(measured), [measured[size] / self._prior[size] for size in measured])
        costs = np.maximum(1.0, scales * list(self._prior.values()))
        bounds = [
            min((cost for other, cost in measured.items() if other >= size), default=np.inf) for size in self._prior
        ]
        self.of = dict(zip(self._prior, np.maximum.accumulate(np.minimum(costs, bounds)).tolist(), strict=True))
