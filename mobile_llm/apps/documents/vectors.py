"""Sentences' vectors as the index stores them, and the search through them."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from mobile_llm.graph import Floats

TOGETHER = 256  # passages, whose vectors then stay in the CPU's cache


def encode(vectors: Floats) -> bytes:
    """Unit vectors as int8, each followed by its scale as a float32."""
    scales = np.maximum(np.abs(vectors).max(axis=1, keepdims=True), np.float32(1e-9)) / np.float32(127)
    return np.concatenate([np.rint(vectors / scales).astype(np.int8), scales.view(np.int8)], axis=1).tobytes()


def _decode(stored: bytes, width: int) -> tuple[Floats, Floats]:
    """The codes, [vectors, width], and their scales, [vectors, 1]."""
    records = np.frombuffer(stored, np.int8).reshape(-1, width + 4)
    return records[:, :width].astype(np.float32), records[:, width:].copy().view(np.float32)


def mean(stored: list[bytes], width: int) -> Floats:
    codes, scales = _decode(b"".join(stored), width)
    return (codes * scales).sum(axis=0) / max(len(codes), 1)


def nearest(rows: Iterator[tuple[int, bytes]], questions: Floats, centre: Floats, most: int) -> list[list[int]]:
    """For each question, the ids of the rows that have the vectors of the highest cosine.

    Angles are seen from `centre`, the mean of the documents. What all of them share then counts for nothing, and a
    bland sentence is no longer near to every question.
    """
    width, targets = len(centre), np.vstack([questions - centre, centre])
    offsets = targets @ centre
    ids, scores = list[int](), [np.empty((0, len(questions)), np.float32)]
    while some := list(islice(rows, TOGETHER)):
        own, stored = zip(*some, strict=True)
        codes, scales = _decode(b"".join(stored), width)
        products = np.einsum("ij,kj->ik", codes, targets) * scales  # not by BLAS, whose threads would spin on
        squares = 1 - 2 * products[:, -1:] + offsets[-1]  # of the distances from the centre
        cosines = (products - offsets)[:, :-1] / np.sqrt(np.maximum(squares, 1e-2))
        scores.append(np.maximum.reduceat(cosines, np.cumsum([0, *map(len, stored[:-1])]) // (width + 4)))
        ids += own
    return [[ids[at] for at in np.argsort(-own)[:most]] for own in np.concatenate(scores).T]
