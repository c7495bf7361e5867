from pathlib import Path

import pytest

from mobile_llm import models
from mobile_llm.errors import MobileLLMError
from mobile_llm.models import embedders
from mobile_llm.weights import catalogue, names
from mobile_llm.weights.names import Reference

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("entry", catalogue.entries(), ids=lambda entry: entry.name)
def test_an_entry_is_consistent_runnable_and_documented(entry):
    assert names.REPO.fullmatch(entry.repo)
    assert names.parse(entry.name).name == Reference(entry.repo, entry.type).name == entry.name
    assert entry.file is None or names.type_of(entry.file) == entry.type
    assert entry.architecture in (embedders if entry.embedder else models).ARCHITECTURES
    page = (ROOT / "docs" / ("documents.md" if entry.embedder else "models.md")).read_text()
    assert f"| `{entry.name}` | {entry.size / 1e6:,.0f} | {entry.type} |" in page


def test_fitting_leaves_room_to_run():
    assert catalogue.fitting(400_000_000) == []
    assert [entry.name for entry in catalogue.fitting(10**9)] == [
        "smollm2-135m",
        "smolvlm-256m",
        "smollm2-360m",
        "lfm2.5-350m",
    ]
    assert [entry.name for entry in catalogue.fitting(2_400_000_000)][-2:] == ["qwen3-1.7b", "gemma4-e2b"]
    assert catalogue.fitting(8 << 30) == [entry for entry in catalogue.entries() if not entry.embedder]


FILES = [
    "Qwen3-Q4_0_4_4.gguf",
    "Qwen3-Q4_0.gguf",
    "mmproj-Qwen3-Q4_0.gguf",
    "MTP/Qwen3-Q4_0-MTP.gguf",
    "imatrix_unsloth.gguf",
    "qwen3.q4_k_m.GGUF",
    "Qwen3-UD-Q4_K_XL.gguf",
    "Qwen3-IQ4_XS-imat.gguf",
    "Qwen3-BF16.gguf",
    "Qwen3-fp16.gguf",
    "Q8_0/Qwen3-00002-of-00002.gguf",
    "Q8_0/Qwen3-00001-of-00002.gguf",
    "Qwen3-Q6_K.gguf.md5",
]


@pytest.mark.parametrize(
    ("tag", "index"),
    [("", 1), ("Q4_0", 1), ("Q4_K_M", 5), ("ud-q4_k_xl", 6), ("IQ4_XS", 7), ("bf16", 8), ("F16", 9), ("Q8_0", 11)],
)
def test_a_tag_picks_one_file(tag, index):
    assert names.choose(Reference("me/qwen", tag), names.gguf_models(FILES)) == FILES[index]


@pytest.mark.parametrize("tag", ["Q4", "Q4_K", "Q6_K", "mmproj-Qwen3-Q4_0.gguf"])
def test_a_tag_is_never_matched_loosely(tag):
    with pytest.raises(MobileLLMError, match="Choose one of"):
        names.choose(Reference("me/qwen", tag), names.gguf_models(FILES))


@pytest.mark.parametrize(
    ("tag", "meant", "others"),
    [
        ("", "Phi-3-mini-4k-instruct-q4", ["Phi-3-mini-4k-instruct-fp16"]),
        ("fp16", "Phi-3-mini-4k-instruct-fp16", ["Phi-3-mini-4k-instruct-q4"]),
        ("", "a-Q4_1", ["a-Q8_0", "a-Q4_0_4_4", "a-Q3_K_M"]),
        ("", "a-Q3_K_M", ["a-F16", "a-Q2_K", "a"]),
        ("", "a-F16", ["a-F32", "a-BF16"]),
        ("", "a-Q8_0", ["dflash-a-Q4_0", "eagle3-a-Q4_0", "dspark_a-Q4_0", "a-DFlash-Q4_0", "a-draft-Q4_0"]),
        ("", "a-MTP-Q4_0", ["a-MTP-Q8_0", "mtp-a-Q4_0"]),
        ("a-draft-Q4_0.gguf", "a-draft-Q4_0", ["a-Q4_0"]),
        ("Q4_K_XL", "a-UD-Q4_K_XL", ["a-Q4_K_M"]),
        ("Q4_K_M", "a-Q4_K_M", ["a-UD-Q4_K_M"]),
        ("", "a-Q4_0", ["a-QAD-Q4_0", "a-qat-Q4_0"]),
        ("", "a-QAD-Q4_0", ["a-Q4_K_M"]),
        ("a-Q4_0.gguf", "a-Q4_0", ["old/a-Q4_0"]),
    ],
)
def test_the_file_that_was_meant_is_chosen(tag, meant, others):
    files = [f"{name}.gguf" for name in (*others, meant)]
    assert names.choose(Reference("me/a", tag), names.gguf_models(files)) == files[-1]


def test_a_drafter_does_not_supply_a_type_that_the_model_lacks():
    with pytest.raises(MobileLLMError, match="has no Q4_0"):
        names.choose(Reference("me/a", "Q4_0"), ["a-Q8_0.gguf", "a-draft-Q4_0.gguf"])


def test_a_tie_is_broken_only_by_the_catalogue():
    models = ["gemma-3-1b-it-Q4_K_M.gguf", "gemma-3-1b-it-pruned-Q4_K_M.gguf"]
    assert names.choose(names.parse("gemma3-1b"), models) == models[0]
    with pytest.raises(MobileLLMError, match="several such files"):
        names.choose(Reference("me/gemma", "Q4_K_M"), models)
