"""Embedder and `mobile-llm embed`, against the vectors that transformers gives random-weight models."""

import json
import random
import threading

import numpy as np
import pytest
import tokenizers
from support.embedders import NAMES, SPECIAL, add_word_pieces, expected_vectors, write_embedder
from support.tiny_models import write_model
from support.vocabulary import IM_END, write_metadata

from mobile_llm import LLM, Embedder, MobileLLMError, Tokenizer

pytest_plugins = ["support.commands"]

ATOMS = [*"    \n\t'.$^_09aeAZÉéЖжßİΣς▁#", "the", "The", "naïve", "\u00a0", "\u3000", "你好", "かな", "한글", "🙂", "½"]
ATOMS += ["नमस्ते", "e\u0301", "\u200d", "\x85", "\x1c", "\0", "\ufffd", "ΟΔΟΣ", "。", "—", "👩‍👧", "\u2028", "a" * 99]


@pytest.fixture
def bert(tmp_path):
    with Embedder(write_embedder(tmp_path / "e5-tiny.gguf"), device="numpy") as embedder:
        yield embedder


@pytest.mark.parametrize("name", NAMES)
def test_numpy_matches_transformers(tmp_path, name):
    texts, expected = expected_vectors(name)
    with Embedder(write_embedder(tmp_path / "model.gguf", name), device="numpy") as embedder:
        vectors = embedder.embed(texts)
    assert vectors.dtype == np.float32
    assert np.linalg.norm(vectors - expected, axis=1).max() < 1e-3  # keys and values are rounded to halves


def test_a_qwen3_text_ends_in_the_token_that_is_pooled(tmp_path):
    with Embedder(write_embedder(tmp_path / "model.gguf", "qwen3"), device="numpy") as embedder:
        assert embedder.tokenize(["a<|im_end|>"]) == [[*b"a<|im_end|>", IM_END]]


@pytest.mark.parametrize("lowercase", [True, False])
def test_word_piece_matches_the_tokenizers_library(tmp_path, lowercase):
    rng = random.Random(0)
    texts = ["".join(rng.choices(ATOMS, k=rng.randrange(30))) for _ in range(900)]
    reference = tokenizers.BertWordPieceTokenizer(lowercase=lowercase)
    trained_on = [text.replace("▁", "").replace("🙂", "") for text in texts[:300]]
    reference.train_from_iterator(trained_on, vocab_size=600, special_tokens=SPECIAL, show_progress=False)

    def fill(writer):
        add_word_pieces(writer, sorted(reference.get_vocab(), key=reference.token_to_id))
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)

    tokenizer = Tokenizer.from_gguf(write_metadata(tmp_path / "vocabulary.gguf", fill))
    for text in texts:
        assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False).ids, repr(text)


def test_texts_are_framed_prefixed_and_never_become_control_tokens(bert):
    def spelled(text, **options):
        return bert.tokenizer.decode(bert.tokenize([text], **options)[0])

    assert spelled("The [SEP]") == "[CLS] the [ sep ][SEP]"
    assert spelled("cat", kind="query") == "[CLS] query : cat[SEP]"
    assert spelled("cat", kind="document") == "[CLS] passage : cat[SEP]"


def test_a_long_text_is_refused_by_name_unless_it_may_be_cut(bert):
    with pytest.raises(MobileLLMError, match=r"Text 2 of 2 \('cat cat.*has 129 tokens.*reads 128"):
        bert.embed(["the", "cat " * 127])
    np.testing.assert_array_equal(bert.embed(["cat " * 500], truncate=True), bert.embed(["cat " * 126]))


def test_dimensions_keep_the_first_values_at_length_one(bert):
    first = bert.embed(["cat"])[:, :8]
    np.testing.assert_allclose(bert.embed(["cat"], dimensions=8), first / np.linalg.norm(first), atol=1e-6)
    assert bert.embed([]).shape == (0, 64)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("one text", {}, "must be a list"),
        ([None], {}, "Text 1 of 1 cannot be None"),
        ([[]], {}, "is empty"),
        ([[1, 301]], {}, "301 in text 1 of 1 is not a token id"),
        ([[1]], {"kind": "query"}, "get no prefix"),
        (["a"], {"kind": "passage"}, "kind cannot be"),
        (["a"], {"dimensions": 65}, "from 1 to 64"),
    ],
)
def test_bad_input_is_refused(bert, texts, options, message):
    with pytest.raises(MobileLLMError, match=message):
        bert.embed(texts, **options)


def test_work_can_be_cancelled_and_a_closed_model_refuses(bert):
    cancel = threading.Event()
    bert.listeners.on_progress = lambda *_: cancel.set()
    with pytest.raises(MobileLLMError, match="cancelled"):
        bert.embed(["cat " * 100] * 9, cancel=cancel)
    bert.close()
    with pytest.raises(MobileLLMError, match="closed"):
        bert.embed(["cat"])


def test_each_kind_of_model_is_refused_for_the_other_job(tmp_path):
    with pytest.raises(MobileLLMError, match="is an embedding model"):
        LLM(write_embedder(tmp_path / "bert.gguf"))
    with pytest.raises(MobileLLMError, match="is not an embedding model"):
        Embedder(write_model(tmp_path / "chat.gguf", "qwen3"))
    with pytest.raises(MobileLLMError, match="reranker"):
        Embedder(write_embedder(tmp_path / "rank.gguf", "qwen3", pooling_type=4))


def test_the_command_prints_a_vector_for_each_text(command, bert, tmp_path):
    expected, run = bert.embed(["the cat", "é"]), ("embed", bert.path, "--device", "numpy")
    (tmp_path / "lines.txt").write_bytes("\ufeffthe cat\r\né\r\n \r\n\r\n".encode())
    for result in (command(*run, "the cat", "é"), command(*run, "-f", "lines.txt"), command(*run, stdin="the cat\né")):
        np.testing.assert_array_equal(np.float32([json.loads(line) for line in result.out.splitlines()]), expected)
    assert "--truncate" in command(*run, "cat " * 200).err
    assert np.shape(json.loads(command(*run, "cat " * 200, "--truncate", "--json").out)["embeddings"]) == (1, 64)
