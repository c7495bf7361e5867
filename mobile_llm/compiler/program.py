"""A graph made static: the buffers that it needs and the kernels to launch. Nothing here touches a device."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np

from mobile_llm.compiler.batch import Batch
from mobile_llm.graph import Floats, Op, Retention
from mobile_llm.kernels.config import KernelConfig
from mobile_llm.kernels.source import Kernel

if TYPE_CHECKING:
    from mobile_llm.compiler.expert_slots import Fetch

SLACK = 256  # bytes that a runner adds to every buffer, since vector loads may read past the last value

Role = Literal["weights", "constant", "floats", "q8", "state", "input", "output"]
Groups = tuple[int, int, int]
Made = TypeVar("Made")


@dataclass(eq=False)
class Buffer:
    role: Role
    nbytes: int  # of a state buffer: what one sequence needs for a full context
    content: Callable[[], Iterable[np.ndarray]] | None = None  # its bytes, in order; zeros if None


Argument = Buffer | int | float


class Copy(NamedTuple):
    """Bytes that go from one buffer to another on the device."""

    source: Buffer
    start: int
    target: Buffer
    at: int
    nbytes: int


class Extent(NamedTuple):
    """What the number of a launch's work-groups may depend on."""

    tokens: int
    sequences: int = 1
    last_split: int = 0  # the KV split of the highest position


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    arguments: list[Argument]
    groups: Callable[[Extent], Groups]
    images: dict[int, int] = field(default_factory=dict)  # the arguments read as images, and their words a texel
    before: Callable[[Any], None] | None = None  # host work: it is given the runner once the launches before are done


@dataclass(frozen=True)
class Place:
    """Where floats are: token t's start at `at + t * stride`."""

    buffer: Buffer
    at: int
    stride: int


@dataclass(frozen=True)
class StateBuffer:
    """One layer's pages, or some of their heads: [page][page_bytes]. It grows as the KV cache needs more."""

    buffer: Buffer
    retention: Retention
    page_bytes: int
    most_pages: int  # that one allocation can hold
    scratch: bool = False  # its content lasts for one layer only, so it is neither copied nor saved


@dataclass
class Bucket:
    """The launches for up to some number of tokens."""

    body: list[Launch] = field(default_factory=list)
    remembering: int = 0  # the launches up to the last that changes state: all that is needed without outputs
    head: list[Launch] = field(default_factory=list)  # for that many outputs; empty above FEW_TOKENS
    first_piece: int = 0  # how many of those give the candidates of the head's first piece
    floats: dict[Op, Place] = field(default_factory=dict)
    q8: dict[Op, Buffer] = field(default_factory=dict)


@dataclass
class Pool:
    """What is made once and then shared: graphs that are compiled into one pool read the same weights and states."""

    made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]


@dataclass
class Program:
    config: KernelConfig
    context: int
    pool: Pool
    step: Buffer  # as Batch.step gives it
    candidates: Buffer  # int32 [output][piece of the head][TOP_SLOTS][2], as top_select.cl writes it
    split: int  # positions in a KV split of decode attention
    chunk: int  # tokens of a usual prefill batch; the largest bucket may have room for a picture
    buckets: dict[int, Bucket] = field(default_factory=dict)
    # What the host writes for each batch: a place, and a function that gives its rows, or None if it has none.
    inputs: list[tuple[Place, Callable[[Batch], Floats | None]]] = field(default_factory=list)
    named_inputs: dict[str, Place] = field(default_factory=dict)
    host_reads_ids: bool = False  # to look embeddings up in the file
    exact: frozenset[str] = frozenset()  # as the graph's
    widens_in_memory: bool = False  # in prefill, which then has a cost that does not shrink with the prompt
    routes: bool = False  # to experts
    outputs: dict[str, tuple[Place, int]] = field(default_factory=dict)  # with their widths; all but the head
    logits: list[tuple[Place, int]] = field(default_factory=list)  # each piece of the head, and its rows
    states: list[StateBuffer] = field(default_factory=list)
    retentions: list[Retention] = field(default_factory=list)  # in the order of the step buffer's page tables
    fetches: list["Fetch"] = field(default_factory=list)  # of all buckets, where experts stream

    def config_for(self, op: Op) -> KernelConfig:
        exact = self.exact and any(matrix.name in self.exact for matrix in op.matrices)
        return replace(self.config, widening=False) if exact else self.config

    @property
    def launches(self) -> list[Launch]:
        return [launch for bucket in self.buckets.values() for launch in (*bucket.body, *bucket.head)]

    @property
    def buffers(self) -> list[Buffer]:
        written = [self.step, *(place.buffer for place, _ in self.inputs)]
        return list(dict.fromkeys([*buffers_of(self.launches), *written]))


def buffers_of(launches: Iterable[Launch]) -> list[Buffer]:
    """In the order of their first use."""
    arguments = (argument for launch in launches for argument in launch.arguments)
    return list(dict.fromkeys(argument for argument in arguments if isinstance(argument, Buffer)))


def kernels_of(launches: Iterable[Launch]) -> list[Kernel]:
    """In the order of their first use."""
    return list(dict.fromkeys(launch.kernel for launch in launches))
