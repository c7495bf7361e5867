"""What makes a matrix kernel multiply experts: its third dimension goes through a list of tiles (kernels/abi.py)."""

from collections.abc import Callable
from dataclasses import dataclass

from mobile_llm.compiler.program import Argument, Buffer

NO_END = 1 << 30  # of the last allocation's slots, so that the launch does not depend on how many there are


@dataclass(frozen=True)
class Tiles:
    buffer: Buffer
    count: Callable[[int], int]  # for a number of tokens
    q8_rows: int  # that quantised inputs are laid out for
    used: int  # experts for each token
    source_word: int  # of a tile: the first row of the input
    # A single token's kernels read q8 blocks one after the other, so there a row is that many tokens from the next.
    source_step: int = 1
    result_step: int = 1
    first_slot: int = 0
    end_slot: int = NO_END
    slot_rows: int = 0

    @property
    def arguments(self) -> list[Argument]:
        """A routed kernel's last ones."""
        return [self.source_word, self.source_step, self.result_step, self.first_slot, self.end_slot, self.slot_rows]
