"""Which pages of a state a sequence keeps."""

from mobile_llm.graph import Retention
from mobile_llm.kernels.abi import PAGE
from mobile_llm.kernels.config import FEW_TOKENS

REWIND = FEW_TOKENS  # positions that a sliding window keeps beyond its size, so that a few tokens can be taken back
# A sequence's share of a batch that is no longer than this can be taken back but for its first token, in any model.
REVOCABLE = 8


def committed(tokens: int) -> int:
    """How many of a sequence's new tokens go into a delta rule's state for good. The others go into its journal."""
    return 1 if tokens <= REVOCABLE else tokens


def first_kept(retention: Retention, position: int) -> int:
    """The index of the first page that is kept when tokens are added from `position` on."""
    return max(0, position - retention.window + 1 - REWIND) // PAGE if retention.window else 0


def pages_for(retention: Retention, context: int, chunk: int) -> int:
    """The most that one sequence uses at a time."""
    if not retention.paged:
        return 1
    return -(-min(context, (retention.window or context) + REWIND + chunk + PAGE) // PAGE)
