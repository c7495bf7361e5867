import random
from itertools import pairwise

import gguf
import pytest
import regex
from conftest import FIXTURES
from support.text_files import open_template
from support.vocabulary import END_OF_TEXT, IM_END, IM_START, byte_tokens, write_metadata

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.pre_tokenizer import PRE_TOKENIZERS
from mobile_llm.text.tokenizer import Tokenizer

BYTE_NAMES = [f"<0x{byte:02X}>" for byte in range(256)]


def write_tokenizer(folder, model, tokens, *, control=(), user_defined=(), architecture="llama", **keys):
    """`keys` are those under tokenizer.ggml."""
    kinds = dict.fromkeys(BYTE_NAMES, 6) | dict.fromkeys(control, 3) | dict.fromkeys(user_defined, 4)

    def fill(writer):
        types = [kinds.get(token, 1) for token in tokens]
        for key, value in {"model": model, "tokens": tokens, "token_type": types, **keys}.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))

    return Tokenizer.from_gguf(write_metadata(folder / "tokenizer.gguf", fill, architecture))


def random_merges(rng, alphabet):
    tokens, merges = list(alphabet), []
    while len(merges) < 80:
        pair = rng.choice(tokens[:30]), rng.choice(tokens[:12])
        if pair not in merges:
            merges.append(pair)
            tokens += ["".join(pair)] * ("".join(pair) not in tokens)
    rng.shuffle(merges)  # so that ids say nothing of ranks
    return tokens, merges


def textbook_merge(text, rank):
    symbols = list(text)
    while found := [(rank(pair), at) for at, pair in enumerate(pairwise(symbols)) if rank(pair) is not None]:
        at = min(found)[1]
        symbols[at : at + 2] = [symbols[at] + symbols[at + 1]]
    return symbols


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_merging_equals_the_textbook_algorithm(tmp_path, model, seed):
    rng = random.Random(seed)
    tokens, merges = random_merges(rng, "abc" if model == "gpt2" else "abc▁")
    if model != "gpt2":  # leave one letter that no token has before a space, where the text may be cut
        merges = [pair for pair in merges if "a▁" not in "".join(pair)]
        tokens = [token for token in tokens if "a▁" not in token]
    scores = [float(rng.randrange(20)) for _ in tokens]
    keys = {"pre": "gpt-2", "merges": [" ".join(pair) for pair in merges], "scores": scores, "add_space_prefix": False}
    tokenizer = write_tokenizer(tmp_path, model, tokens, **keys)

    def rank(pair):
        if model == "llama":
            return -scores[tokens.index("".join(pair))] if "".join(pair) in tokens else None
        return merges.index(pair) if pair in merges else None

    for _ in range(60):
        text = "".join(rng.choices("abc" if model == "gpt2" else "abc ", k=rng.randrange(40)))
        assert [tokens[i] for i in tokenizer.encode(text)] == textbook_merge(text.replace(" ", "▁"), rank)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| camelCase|'s| | 12345|!|\n|/|e|\u0301"),
        ("smollm", "I|'|M| camelCase|'s|  |1|2|3|4|5|!|\n|/|e|\u0301"),
        ("llama-bpe", "I|'M| camelCase|'s| | |123|45|!\n|/e|\u0301"),
        ("qwen2", "I|'M| camelCase|'s| | |1|2|3|4|5|!\n|/e|\u0301"),
        ("qwen35", "I|'M| camelCase|'s| | |1|2|3|4|5|!\n|/e\u0301"),
        ("tekken", "I|'M| camel|Case|'s| | |1|2|3|4|5|!\n/|e\u0301"),
        ("gpt-4o", "I'M| camel|Case's| | |123|45|!\n/|e\u0301"),
    ],
)
def test_each_family_cuts_words_by_its_own_rule(pre, words):
    assert regex.findall(PRE_TOKENIZERS[pre].pattern, words.replace("|", "")) == words.split("|")


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", [4]), ("dbrx", [3, 2])])
def test_some_families_take_a_whole_word_that_no_merge_makes(tmp_path, pre, expected):
    tokenizer = write_tokenizer(tmp_path, "gpt2", ["a", "b", "c", "ab", "abc"], pre=pre, merges=["a b"])
    assert tokenizer.encode("abc") == expected


@pytest.mark.parametrize("pre", {each: name for name, each in PRE_TOKENIZERS.items()}.values())
def test_any_text_survives_the_round_trip(tmp_path, pre):
    _, tokenizer = open_template(tmp_path, pre=pre)
    rng = random.Random(0)
    for _ in range(30):
        text = "".join(rng.choices(" \n\r\t\0\x85'aA1.é你🙂\u0301\ufeff", k=30))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_half_a_character_becomes_the_replacement_character(tmp_path):
    _, tokenizer = open_template(tmp_path)
    assert tokenizer.encode("a\udcff") == list("a\ufffd".encode())


def test_control_tokens_are_read_only_on_request(tmp_path):
    _, tokenizer = open_template(tmp_path, user_defined=["<b>", "<b>é"])
    assert tokenizer.encode("<|im_end|>") == list(b"<|im_end|>")
    assert tokenizer.encode("<|im_start|>x<<|im_end|>", special=True) == [IM_START, *b"x<", IM_END]
    assert tokenizer.encode("<b><b>é") == [IM_END + 1, IM_END + 2]
    assert tokenizer.decode([IM_START, IM_END + 2]) == "<|im_start|><b>é"


def test_merges_never_make_a_control_token(tmp_path):
    tokens = ["<", "s", ">", "<s", "<s>"]
    tokenizer = write_tokenizer(tmp_path, "llama", tokens, control=["<s>"], add_space_prefix=False)
    assert tokenizer.encode("<s>") == [3, 2]


def test_token_bytes(tmp_path):
    _, tokenizer = open_template(tmp_path, size=270, user_defined=["<é>"])
    assert tokenizer.token_bytes[:259] == [*(bytes([byte]) for byte in range(256)), b" t", b"he", b" the"]
    assert tokenizer.token_bytes[END_OF_TEXT:] == [b"", b"", b"", "<é>".encode(), b"", b""]
    assert tokenizer.piece(270) == b""


def test_sentencepiece_prefix_and_byte_fallback(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "llama", [*BYTE_NAMES, "<s>", "▁", "a", "▁a"], control=["<s>"])
    assert tokenizer.encode("a é") == [259, 257, 0xC3, 0xA9]
    assert tokenizer.encode_prompt("a<s>a") == [256, 259, 256, 259]
    assert tokenizer.decode([259, 257, 0xC3, 0xA9, 256, 259]) == "a é<s>a"
    assert tokenizer.encode("") == []


def test_phi3_markers_swallow_the_space_after_them(tmp_path):
    tokens = ["<|user|>", "▁", "a", "▁a", "\n"]
    tokenizer = write_tokenizer(tmp_path, "llama", tokens, control=tokens[:1], architecture="phi3")
    assert tokenizer.encode("<|user|>\na", special=True) == [0, 3]


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_prompt_gets_one_bos_if_the_file_asks(tmp_path, add_bos):
    _, tokenizer = open_template(tmp_path, add_bos=add_bos)
    assert tokenizer.encode("x") == [ord("x")]
    assert tokenizer.encode_prompt("x") == [END_OF_TEXT] * add_bos + [ord("x")]
    assert tokenizer.encode_prompt("<|endoftext|>x") == [END_OF_TEXT, ord("x")]


@pytest.mark.parametrize("marker", ["<|end|>", "<end_of_turn>", "<|eot_id|>", "<|im_end|>", "<turn|>"])
def test_an_end_of_turn_token_is_found_and_hidden_whatever_its_type(tmp_path, marker):
    tokens = [*byte_tokens(), "<stop>", marker, "<s>", "</s>"]
    tokenizer = write_tokenizer(tmp_path, "gpt2", tokens, pre="qwen2", merges=["a b"], eos_token_id=256)
    assert tokenizer.end_tokens == {256, 257}
    assert tokenizer.piece(257) == b""
    assert tokenizer.encode(marker, special=True) == [257]


@pytest.mark.parametrize(
    ("model", "keys", "named"),
    [
        ("rwkv", {}, "'rwkv'"),
        ("bert", {}, "unknown words"),
        ("gpt2", {"pre": "viking", "merges": ["a b"]}, "'viking'"),
        ("gpt2", {"merges": ["a b"]}, "tokenizer.ggml.pre"),
        ("gpt2", {"pre": "qwen2"}, "tokenizer.ggml.merges"),
        ("llama", {"scores": [1.0]}, "tokenizer.ggml.scores"),
        ("llama", {"eos_token_id": 2}, "eos_token_id"),
    ],
)
def test_refusals_name_the_cause(tmp_path, model, keys, named):
    with pytest.raises(MobileLLMError, match=named):
        write_tokenizer(tmp_path, model, ["a", "b"], **keys)


def test_the_fixtures_vocabulary():
    tokenizer = Tokenizer.from_gguf(FIXTURES / "llama.gguf")
    assert tokenizer.encode("x a") == [ord("x"), 256]
    for token in (-1, len(tokenizer)):
        with pytest.raises(MobileLLMError, match="outside the vocabulary"):
            tokenizer.decode([token])


def test_cached_merges_serve_only_their_own_vocabulary(tmp_path, monkeypatch):
    def encoded(tokens, merges, control=()):
        found = write_tokenizer(tmp_path, "gpt2", tokens, merges=merges, pre="gpt-2", control=control)
        return [tokens[token] for token in found.encode("abc")]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokens = ["a", "b", "c", "ab", "bc"]
    for _ in range(2):
        assert encoded(tokens, ["a b", "b c"], control=["ab"]) == ["a", "bc"]
        assert encoded(tokens, ["a b", "b c"]) == encoded(tokens[::-1], ["a b", "b c"]) == ["ab", "c"]
        assert encoded(tokens, ["b c", "a b"]) == ["a", "bc"]
        monkeypatch.setattr("mobile_llm.text.tokenizer.merge_table", None)
