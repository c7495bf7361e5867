"""What an executable and its KV cache promise, for each kind of state."""

from functools import cache

import numpy as np
import pytest
from support.backends import check_rewinding, decoded_logits, on_paths, open_path
from support.tiny_models import FIXTURES, prompt_logits, reference_logits, relative_error

from mobile_llm import models
from mobile_llm.compiler import ops
from mobile_llm.compiler.batch import Batch, Extension
from mobile_llm.compiler.pages import REVOCABLE
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.runtime.kv_cache import CacheFull, Snapshot
from mobile_llm.weights.gguf_file import GGUFFile

CONTEXT = 256  # the fixtures' own, so that their kernels are built once
TOKENS, OTHER_TOKENS = np.random.default_rng(0).integers(0, 300, (2, 600)).tolist()

pytestmark = [
    on_paths("native", "numpy"),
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
        backend.submit(tokens[start : start + backend.chunk], 0, prefill=True)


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
        start, size = backend.position, REVOCABLE if name == "qwen35" else FEW_TOKENS
        kept = 1 + start % 7
        backend.submit([*TOKENS[start : start + kept], *OTHER_TOKENS[: size - kept]], size)
        backend.rewind(start + kept)
        assert_continues(backend, name, 3)


def test_forks_and_snapshots(path, name):
    """The last lie past the first size of a pool, which the other cache must grow to."""
    backend, other = open_fixture(name, path, 600), open_fixture(name, path, 600)
    for position in (1, 64, 400):
        backend.rewind(0)
        feed(backend, TOKENS[:position])
        checkpoint = backend.cache.fork(backend.sequence)
        for _ in range(2):
            feed(backend, OTHER_TOKENS[:150])
            backend.sequence = backend.cache.fork(checkpoint)
            assert backend.earliest <= backend.position == position
            assert_continues(backend, name)
        other.rewind(0)
        feed(other, OTHER_TOKENS[:150])
        for restored in other.cache.restore(backend.cache.snapshot([checkpoint, backend.sequence])):
            other.sequence = restored
            assert_continues(other, name)


def test_a_foreign_snapshot_is_refused_and_nothing_is_lost(path, name):
    backend = open_fixture(name, path)
    feed(backend, TOKENS[:20])
    snapshot = backend.cache.snapshot([backend.sequence])
    for pages in (snapshot.pages[:-1], [each[:-1] for each in snapshot.pages]):
        with pytest.raises(ValueError, match="another cache"):
            backend.cache.restore(Snapshot(snapshot.sequences, pages))
    assert_continues(backend, name)


def test_a_token_has_the_same_bits_in_any_batch(path, name):
    """Each of 16 sequences goes alone, then all go together in other chunks, and fill more than one context."""
    backend, rng = open_fixture(name, path), np.random.default_rng(1)
    prompts = [rng.integers(300, size=length).tolist() for length in (200, 131, 64, *range(1, 27, 2))]
    alone = []
    for prompt in prompts:
        backend.rewind(0)
        feed(backend, prompt)
        alone.append(decoded_logits(backend, TOKENS[:3]))

    cache, sequences = backend.cache, [backend.cache.new_sequence() for _ in prompts]
    while left := [(each, p[each.length :]) for each, p in zip(sequences, prompts, strict=True) if p[each.length :]]:
        extensions = [Extension(each, rest[: rng.integers(1, 14)]) for each, rest in left[-4:]]
        backend.executable.run(Batch(extensions, prefill=True), cache)
    for step in range(3):
        outputs = backend.executable.run(Batch([Extension(each, [TOKENS[step]], 1) for each in sequences]), cache)
        for index, expected in enumerate(alone):
            # NumPy's prefill is BLAS, whose order of sums follows the shape.
            np.testing.assert_allclose(outputs.logits(index), expected[step], rtol=0, atol=2e-2 * (path == "numpy"))


def test_a_fork_shares_its_pages_and_a_full_cache_loses_nothing(path, name):
    backend = open_fixture(name, path)
    cache = backend.cache
    feed(backend, TOKENS[:200])
    fork = cache.fork(backend.sequence)
    assert cache.nbytes([fork, backend.sequence]) == cache.nbytes([fork])
    cache.allowance = lambda taken: 0
    with pytest.raises(CacheFull):
        backend.submit([1], 1)
    assert cache.extra_bytes == 0
    del fork
    assert_continues(backend, name)


def test_given_embeddings_stand_in_for_the_table_s_rows(path, name):
    graph = models.load(GGUFFile(FIXTURES / f"{name}.gguf")).graph
    table = next(op for op in graph.ops if isinstance(op, ops.Embed) and op.replaceable)
    backend = open_path(graph, path)
    given = table.table.lookup(TOKENS[:20]) * np.float32(table.scale)
    ids = TOKENS[:20] if name == "gemma4" else OTHER_TOKENS[:20]  # Gemma 4's layers look the ids up too
    other = backend.cache.new_sequence()
    extensions = [Extension(other, TOKENS[:5], 1), Extension(backend.sequence, ids, 1, given)]
    outputs = backend.executable.run(Batch(extensions, prefill=True), backend.cache)
    assert relative_error(np.array([outputs.logits(0), outputs.logits(1)]), expected_logits(name)[[4, 19]]) < 5e-3


def test_outputs_are_those_of_the_last_tokens(path, name):
    backend = open_fixture(name, path)
    for count, outputs in ((40, 1), (FEW_TOKENS + 1, FEW_TOKENS), (7, 0), (5, 2), (1, 0), (backend.chunk, 3), (1, 1)):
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
