"""The state of a layer that updates it in place."""

import numpy as np

from mobile_llm.compiler.batch import SequenceState
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.graph import Floats, ReferenceKV, Retention, State, node


@node
class RecurrentState(State):
    shape: tuple[int, ...]  # of the reference's floats
    rewind: int = 0

    def retention(self, context: int) -> Retention:
        return Retention(paged=False, rewind=self.rewind)

    def page_bytes(self, kv: ReferenceKV) -> int:
        return 4 * int(np.prod(self.shape))

    def of(self, run: Evaluation, sequence: SequenceState, start: int) -> Floats:
        """To be updated in place. A sequence begins with zeros."""
        floats = run.page(self, sequence, 0).view(np.float32).reshape(self.shape)
        if not start:
            floats.fill(0)
        return floats
