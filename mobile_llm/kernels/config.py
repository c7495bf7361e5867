"""A config is one way to build and launch the shared kernels: a family's primitives, and its shapes of work."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from mobile_llm.kernels.abi import AS_FLOATS, AS_Q8
from mobile_llm.weights.quants.layout import Layout

FEW_TOKENS = 16  # the most in a decode step; each gets the same bits as it would alone


@dataclass(frozen=True)
class MatrixShape:
    """The constants of a GPU's matrix kernels."""

    vector: int
    lanes: int
    rows: int  # of a group
    slices: int = 1
    tokens: int = 1  # of a lane
    together: int = 1
    token_lanes: int = 1


@dataclass(frozen=True, kw_only=True)
class KernelConfig(ABC):
    family: str
    dot: str  # the form of the innermost product
    vector: int
    tile_rows: int  # of the weights' layout
    lanes: int  # of the groups of the small kernels
    chunk: int  # the most tokens in a submission; a power of two above FEW_TOKENS
    split: int  # positions that decode attention deals out to its KV splits at a time; whole pages
    most_splits: int  # of the context in decode attention
    in_groups: bool = False  # a GPU's: sizes are arguments where that saves builds, and prefill has its own kernel
    widening: bool = True  # off for an operation with a matrix that it would hurt

    @property
    def label(self) -> str:
        return f"{self.family} ({self.dot})"

    @property
    def buckets(self) -> tuple[int, ...]:
        """A submission runs on the kernels of the first bucket that has room for its tokens."""
        return (1, FEW_TOKENS, self.chunk)

    def q8_tokens(self, bucket: int) -> int:
        """The tokens that a buffer of int8 activations is laid out for."""
        return bucket

    @property
    def images(self) -> tuple[str, ...]:
        """The roles of the buffers that matrix kernels read as images."""
        return ()

    def input_form(self, layout: Layout, bucket: int) -> int:
        """How a product with such weights wants its input."""
        return AS_Q8 if layout.quant else AS_FLOATS

    def widens(self, layout: Layout, bucket: int) -> bool:
        """Whether products with such weights round them to int8, as widening.py describes."""
        return False

    def takes_bf16(self, layouts: tuple[Layout, ...]) -> bool:
        """Whether a launch on these weights wants its inputs rounded to BF16."""
        return False

    def pairs_tokens(self, bucket: int) -> bool:
        """Whether products with quantised weights, but for experts', want their q8 blocks in pairs of tokens."""
        return False

    def lanes_for(self, items: int) -> int:
        """Of a group that has about this many things to do, and that little else runs beside."""
        return self.lanes

    @abstractmethod
    def delta_shape(self, key_size: int, value_size: int) -> tuple[int, int, int]:
        """Slices, columns and the unrolling of ops/delta_rule.cl."""


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


def power_of_two_below(limit: int) -> int:
    """The largest that is at most `limit`, and at least 1."""
    return 1 << max(limit, 1).bit_length() - 1


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
