"""A chat's KV cache on disk, so that it goes on after a restart without being read again. It is only a cache.

An entry is a 32-byte key, the 8-byte length of a JSON header, that header, and then the arrays: the embeddings of
the pictures, and the pages of the snapshot.
"""

import hashlib
import json
import threading
from collections import deque
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mobile_llm.disk_cache import Cache
from mobile_llm.engine.picture_tokens import Encoding, spans_of
from mobile_llm.runtime.kv_cache import Snapshot
from mobile_llm.storage import cache_dir

VERSION = 3
TOTAL_BYTES = 1 << 30  # for all saved states; the least recently used go first
SPARE_BYTES = 512 << 20  # of the disk are left for things that cannot be rebuilt

# Not an executor: in a forked child its thread is gone and its futures never end, while a dead thread joins at once.
_writer: deque[threading.Thread] = deque(maxlen=1)


class Saved(NamedTuple):
    tokens: list[int]  # each sequence of the snapshot holds a start of these
    prompt_tokens: list[int]  # of each sequence
    cuts: list[tuple[int, int]]
    snapshot: Snapshot


def key_of(*settings: object) -> bytes:
    return hashlib.sha256(ascii((VERSION, *settings)).encode()).digest()


def path_of(name: str) -> Path:
    return _states().folder / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:32]}.state"


def write(name: str, key: bytes, saved: Saved) -> None:
    """The checksum and the disk are left to another thread, which Python waits for at exit."""
    spans = spans_of(saved.tokens)
    tiles = [(start, each.key, each.rows, each.columns) for start, _, each in spans]
    arrays = [*(np.asarray(span.encoding.embeddings) for span in spans), *saved.snapshot.pages]
    header = json.dumps([*saved[:-1], tiles, saved.snapshot.sequences, [array.nbytes for array in arrays]]).encode()
    arguments = path_of(name).name, [key, len(header).to_bytes(8, "little"), header, *(each.data for each in arrays)]
    wait()
    writer = threading.Thread(target=_states().write, args=arguments, name="save-state", daemon=False)
    try:
        writer.start()
    except RuntimeError:  # Python is exiting
        writer.run()
    else:
        _writer.append(writer)


def wait() -> None:
    """Return once every write is done."""
    for writer in list(_writer):
        writer.join()


def read(name: str, key: bytes) -> Saved | None:
    """None if it is absent, damaged or of another model or settings."""
    wait()
    data = _states().read(path_of(name).name)
    if data is None or data[: len(key)] != key:
        return None
    start = len(key) + 8
    end = start + int.from_bytes(data[len(key) : start], "little")
    tokens, prompt_tokens, cuts, tiles, sequences, sizes = json.loads(bytes(data[start:end]))
    arrays = [np.frombuffer(data[at:to], np.uint8) for at, to in pairwise(accumulate(sizes, initial=end))]
    for (at, tile_key, rows, columns), values in zip(tiles, arrays, strict=False):
        embeddings = values.copy().view(np.float32).reshape(rows * columns, -1)
        own = Encoding(tile_key, rows, columns, embeddings=embeddings).tokens(tokens[at])
        tokens[at : at + len(own)] = own[: len(tokens) - at]
    return Saved(tokens, prompt_tokens, cuts, Snapshot(sequences, arrays[len(tiles) :]))


def remove(name: str) -> None:
    wait()
    _states().forget(path_of(name).name)


def remove_all() -> None:
    wait()
    _states().forget("*")


def _states() -> Cache:
    return Cache(cache_dir() / "states", TOTAL_BYTES, SPARE_BYTES)
