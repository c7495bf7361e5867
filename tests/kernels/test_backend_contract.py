"""What runtime/base.py promises, for each kind of state."""

from functools import cache

import numpy as np
import pytest
from support.backends import check_rewinding, decoded_logits, on_paths, open_path
from support.tiny_models import FIXTURES, prompt_logits, reference_logits, relative_error

from mobile_llm import models
from mobile_llm.errors import MobileLLMError
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.base import Snapshot
from mobile_llm.weights.gguf_file import GGUFFile

CONTEXT = 256  # the fixtures' own, so that their kernels are built once
TOKENS, OTHER_TOKENS = np.random.default_rng(0).integers(0, 300, (2, 600)).tolist()

pytestmark = [
    on_paths("native"),
    # Full attention, windows, convolutions and the delta rule.
    pytest.mark.parametrize("name", ["llama", "gemma4", "lfm2", "qwen35"]),
]


def open_fixture(name, path, context=CONTEXT):
    return open_path(models.load(GGUFFile(FIXTURES / f"{name}.gguf")).graph, path, context)


@cache
def expected_logits(name):
    return reference_logits(FIXTURES / f"{name}.gguf", TOKENS, kv="f16")


def feed(backend, tokens):
    for start in range(0, len(tokens), backend.chunk):
        backend.submit(tokens[start : start + backend.chunk], 0)


def assert_continues(backend, name, count=12):
    own = slice(backend.position, backend.position + count)
    logits = [decoded_logits(backend, TOKENS[own][:2]), prompt_logits(backend, TOKENS[own][2:])]
    assert relative_error(np.concatenate(logits), expected_logits(name)[own]) < 5e-3


def test_rewind_reaches_earliest_and_no_further(path, name):
    backend = open_fixture(name, path)
    feed(backend, TOKENS[:230])
    earliest = backend.earliest
    assert {"llama": earliest == 0, "qwen35": earliest == 230}.get(name, 0 < earliest <= 230 - FEW_TOKENS)
    check_rewinding(backend, lambda: assert_continues(backend, name))


def test_rejected_drafts_leave_no_trace(path, name):
    backend = open_fixture(name, path)
    feed(backend, TOKENS[:120])
    while backend.position < 140:
        start, checkpoint = backend.position, backend.snapshot(whole=False)
        backend.submit([*TOKENS[start : start + 2], *OTHER_TOKENS[:6]], FEW_TOKENS)
        if name == "qwen35":
            backend.restore(checkpoint, whole=False)
        else:
            backend.rewind(start + 2)
        assert_continues(backend, name, 3)


def test_checkpoints_and_whole_snapshots(path, name):
    """The last lie past the first size of a cache, which the other backend must grow to."""
    backend, other = open_fixture(name, path, 600), open_fixture(name, path, 600)
    for position in (0, 1, 64, 200, 400):
        backend.rewind(0)
        feed(backend, TOKENS[:position])
        checkpoint, whole = backend.snapshot(whole=False), backend.snapshot(whole=True)
        assert all(array.dtype == np.uint8 for array in whole.arrays)
        for _ in range(2):
            feed(backend, OTHER_TOKENS[:150])
            backend.restore(checkpoint, whole=False)
            assert backend.earliest <= backend.position == position
            assert_continues(backend, name)
        other.rewind(0)
        feed(other, OTHER_TOKENS[:150])
        other.restore(whole, whole=True)
        assert_continues(other, name)


def test_a_foreign_snapshot_is_refused_and_nothing_is_lost(path, name):
    backend = open_fixture(name, path)
    feed(backend, TOKENS[:20])
    arrays = backend.snapshot(whole=True).arrays
    for snapshot in (Snapshot(CONTEXT + 1, arrays), Snapshot(20, arrays[:-1]), Snapshot(20, [])):
        with pytest.raises(MobileLLMError, match="saved state"):
            backend.restore(snapshot, whole=True)
    assert_continues(backend, name)


def test_outputs_are_those_of_the_last_tokens(path, name):
    backend = open_fixture(name, path)
    for count, outputs in ((40, 1), (9, FEW_TOKENS), (7, 0), (5, 2), (1, 0), (backend.chunk, 3), (1, 1)):
        backend.submit(TOKENS[backend.position :][:count], outputs)
        found = backend.candidates()
        assert len(found) == outputs
        for output, expected in enumerate(expected_logits(name)[backend.position - outputs : backend.position]):
            assert relative_error(backend.logits(output), expected) < 5e-3
            np.testing.assert_array_equal(found[output].logits, backend.logits(output)[found[output].tokens])


def test_the_context_holds_exactly_its_size(path, name):
    backend = open_fixture(name, path, 70)
    feed(backend, TOKENS[:60])
    assert_continues(backend, name, 10)
    with pytest.raises(ValueError, match="cannot take"):
        backend.submit([1], 1)


def test_a_score_may_be_abandoned(path, name):
    backend = open_fixture(name, path)
    next(backend.score(TOKENS[:30]))
    assert backend.position == 30
    assert_continues(backend, name)
