"""Pre-tokenizers: the rule by which each family cuts text into the words that merges never cross."""

from dataclasses import dataclass

from mobile_llm.errors import MobileLLMError


@dataclass(frozen=True)
class WordRule:
    pattern: str
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    add_bos: bool = False  # for files that do not say


_SUFFIX = r"'(?:[stmd]|re|ve|ll)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"

_GPT2 = rf"{_SUFFIX}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
# GPT-2's rule after each digit has been cut out, so a digit ends a run of spaces as the end of the text does.
_SINGLE_DIGITS = rf"{_SUFFIX}| ?\p{{L}}+|\p{{N}}|{_SIGNS}|\s+(?![^\s\p{{N}}])|\s+"
_LLAMA3 = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"(?i:{_SUFFIX})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}(?i:{_SUFFIX})?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"

# By `tokenizer.ggml.pre`. The converter names a rule after the first model that had it: Granite 3 carries "refact",
# Granite 4 "dbrx", SmolLM3 "smaug-bpe" and Phi-4-mini "gpt-4o".
RULES = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2 granite-docling": WordRule(_GPT2),
        "smollm refact starcoder": WordRule(_SINGLE_DIGITS),
        "llama-bpe llama3 llama-v3 lfm2": WordRule(_LLAMA3, whole_words=True, add_bos=True),
        "dbrx smaug-bpe": WordRule(_LLAMA3),
        "qwen2 deepseek-r1-qwen": WordRule(_QWEN2),
        "qwen35": WordRule(_QWEN35),
        "tekken pixtral": WordRule(_TEKKEN, whole_words=True, add_bos=True),
        "gpt-4o": WordRule(_GPT4O),
    }.items()
    for name in names.split()
}


def word_rule(name: str) -> WordRule:
    if name not in RULES:
        raise MobileLLMError(
            f"The pre-tokenizer {name[:60]!r} (tokenizer.ggml.pre) is not supported.\n"
            f"Use a recently converted file with one of: {', '.join(sorted(RULES))}."
        )
    return RULES[name]
