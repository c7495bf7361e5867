"""A graph made static: the buffers that it needs and the kernels to launch. Nothing here touches a device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mobile_llm.graph import Embed, Op
from mobile_llm.kernels.source import Kernel

SLACK = 256  # bytes that a runner adds to every buffer, since vector loads may read past the last value

Role = Literal["weights", "constant", "floats", "records", "state", "input", "output"]
Groups = tuple[int, int, int]


@dataclass(eq=False)
class Buffer:
    role: Role
    nbytes: int  # at its largest; a KV cache starts smaller
    content: Callable[[], Iterable[np.ndarray]] | None = None  # its bytes, in order; zeros if None


Argument = Buffer | int | float


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    arguments: list[Argument]
    groups: Callable[[int, int], Groups]  # from the count of tokens, and the number of the last one's span
    images: dict[int, int] = field(default_factory=dict)  # the arguments read as images, and their words a texel


@dataclass(frozen=True)
class Place:
    """Where floats are: token t's start at `at + t * stride`."""

    buffer: Buffer
    at: int
    stride: int


@dataclass(frozen=True)
class State:
    """What a layer remembers."""

    buffer: Buffer
    page_bytes: int = 0  # of a KV cache, which grows by pages; other state is of one size
    reach: int | None = None  # how many earlier positions a token needs, in a ring that has room for `capacity`
    capacity: int = 0
    recurrent: bool = False  # it cannot be rewound at all


@dataclass
class Bucket:
    """The launches for up to some number of tokens."""

    body: list[Launch] = field(default_factory=list)
    remembering: int = 0  # the launches up to the last that changes state: all that is needed without outputs
    head: list[Launch] = field(default_factory=list)  # for that many outputs; empty above FEW_TOKENS
    floats: dict[Op, Place] = field(default_factory=dict)
    records: dict[Op, Buffer] = field(default_factory=dict)


@dataclass
class Program:
    step: Buffer  # int32: the header of common.cl, then the tokens
    found: Buffer  # int32 [output][piece of the head][TOP_SLOTS][2], as top_select.cl writes it
    span: int
    buckets: dict[int, Bucket] = field(default_factory=dict)
    lookups: dict[Embed, Place] = field(default_factory=dict)  # the host fills these from the file
    logits: list[tuple[Place, int]] = field(default_factory=list)  # each piece of the head, and its rows
    states: list[State] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return [launch for bucket in self.buckets.values() for launch in (*bucket.body, *bucket.head)]

    @property
    def buffers(self) -> list[Buffer]:
        return buffers_of(self.launches)


def buffers_of(launches: Iterable[Launch]) -> list[Buffer]:
    """In the order of their first use."""
    arguments = (argument for launch in launches for argument in launch.arguments)
    return list(dict.fromkeys(argument for argument in arguments if isinstance(argument, Buffer)))


def kernels_of(launches: Iterable[Launch]) -> list[Kernel]:
    """In the order of their first use."""
    return list(dict.fromkeys(launch.kernel for launch in launches))
