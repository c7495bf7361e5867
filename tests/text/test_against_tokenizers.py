"""Our token ids against those of the `tokenizers` library, with which the models were trained."""

import json
import random
from pathlib import Path

import gguf
import pytest
import tokenizers
from conftest import TEST_CACHE
from support.vocabulary import write_metadata
from tokenizers import Regex, normalizers, pre_tokenizers

from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights import store

ByteLevel = pre_tokenizers.ByteLevel
ATOMS = [*"     \n\n\r\t'./>!_0123456789aeAZÉéЖжßǅʰİΣς", "the", "The", "HTTP", "'s", "'LL", "</", "\u00a0", "\u3000"]
ATOMS += ["你好", "かな", "한글", "🙂", "½", "٣", "नमस्ते", "e\u0301", "\u200d", "\x85", "Привет", "ÉCOLE", "。", "+="]

# Each family's steps, as its tokenizer.json has them.
SUFFIX, SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*"]


def splits(*patterns):
    return [
        *(pre_tokenizers.Split(Regex(each), "isolated") for each in patterns),
        ByteLevel(add_prefix_space=False, use_regex=False),
    ]


def like_llama3(number):
    return "|".join([SUFFIX, LEAD + r"\p{L}+", number, SIGNS + r"[\r\n]*", SPACES])


STEPS = {
    "gpt-2": [ByteLevel(add_prefix_space=False)],
    "smollm": [pre_tokenizers.Digits(individual_digits=True), ByteLevel(add_prefix_space=False)],
    "llama-bpe": splits(like_llama3(r"\p{N}{1,3}")),
    "dbrx": splits(like_llama3(r"\p{N}{1,3}")),
    "qwen2": splits(like_llama3(r"\p{N}")),
    "qwen35": splits(rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"),
    "minicpm5": splits(r"\p{N}{1,3}", like_llama3(r"\p{N}+")),
    "tekken": splits("|".join([*CASED, r"\p{N}", SIGNS + r"[\r\n/]*", SPACES])),
    "gpt-4o": splits("|".join([*(f"{word}{SUFFIX}?" for word in CASED), r"\p{N}{1,3}", SIGNS + r"[\r\n/]*", SPACES])),
    "deepseek-coder": splits(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}"),
}


def random_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(ATOMS, k=rng.randrange(1, 30))) for _ in range(count)]


def trained(**options):
    """The merges are learnt from unsplit text, so that a word cut in the wrong place gives other tokens."""
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    reference.pre_tokenizer = pre_tokenizers.Sequence(splits())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2500, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    reference.train_from_iterator(random_texts(0, 1500), trainer)
    return reference


def ours(folder, reference, **keys):
    model = json.loads(reference.to_str())["model"]
    keys |= {"tokens": sorted(model["vocab"], key=model["vocab"].get), "merges": list(map(" ".join, model["merges"]))}

    def fill(writer):
        for key, value in keys.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))

    return Tokenizer.from_gguf(write_metadata(folder / "tokenizer.gguf", fill))


def check(tokenizer, reference, texts):
    for text in texts:
        assert tokenizer.encode(text, special=True) == reference.encode(text, add_special_tokens=False).ids, repr(text)


@pytest.mark.parametrize("pre", STEPS)
def test_byte_level_families(tmp_path, pre):
    reference = trained(ignore_merges=pre in ("llama-bpe", "tekken", "minicpm5"))
    reference.pre_tokenizer = pre_tokenizers.Sequence(STEPS[pre])
    check(ours(tmp_path, reference, model="gpt2", pre=pre), reference, random_texts(1, 400))


def test_gemma4(tmp_path):
    reference = tokenizers.Tokenizer(tokenizers.models.BPE())
    reference.normalizer = normalizers.Replace(" ", "▁")
    lines = [line for text in random_texts(0, 1500) for line in text.split("\n")]  # none of its tokens spans lines
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=["\n"], show_progress=False)
    reference.train_from_iterator(lines, trainer)
    check(ours(tmp_path, reference, model="gemma4"), reference, random_texts(1, 400))


@pytest.mark.slow
def test_smollm2(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(TEST_CACHE / "data"))
    reference = tokenizers.Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    pages = [path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md"))]
    check(Tokenizer.from_gguf(store.resolve("smollm2-135m")), reference, [*pages, *random_texts(1, 2000)])
