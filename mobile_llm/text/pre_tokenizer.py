"""Pre-tokenizers: how each family cuts text into the words that merges never cross."""

from dataclasses import dataclass

from mobile_llm.errors import MobileLLMError


@dataclass(frozen=True)
class PreTokenizer:
    pattern: str  # its matches are words, and so is any text between them
    earlier: tuple[str, ...] = ()  # patterns that cut the text first, in turn, and in the same way
    ignore_merges: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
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
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9fa5\uac00-\ud7ff]+")
_NUMBERS, _CJK = r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"

# By `tokenizer.ggml.pre`. The converter names a pre-tokenizer after the first model that had it: Granite 3 carries
# "refact", Granite 4 "dbrx", SmolLM3 "smaug-bpe" and Phi-4-mini "gpt-4o".
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 granite-docling mpt olmo jais trillion exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer(_GPT2),
        "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer(_SINGLE_DIGITS),
        "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": PreTokenizer(
            _LLAMA3, ignore_merges=True, add_bos=True
        ),
        "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_LLAMA3),
        "glm4 glm5": PreTokenizer(_LLAMA3, ignore_merges=True),
        "minicpm5": PreTokenizer(_LLAMA3, (_NUMBERS,), ignore_merges=True),
        "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
        "bailingmoe bailingmoe2 llada-moe": PreTokenizer(_QWEN2),
        "qwen35": PreTokenizer(_QWEN35),
        "tekken pixtral nemotron-3.5-embed": PreTokenizer(_TEKKEN, ignore_merges=True, add_bos=True),
        "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer(_GPT4O),
        "inkling2 granite-embed-multi-97m": PreTokenizer(_GPT4O, ignore_merges=True),
        "deepseek-coder": PreTokenizer(r"\p{N}", _DEEPSEEK_CODER),
        "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(
            rf"{_DEEPSEEK_WORD}[\r\n]*|{_SPACES}", (_NUMBERS, _CJK)
        ),
        "spark2_5": PreTokenizer(r"\p{N}", (_NUMBERS, _CJK, rf"{_DEEPSEEK_WORD}|[\r\n]|\s+(?!\S)|\s+")),
    }.items()
    for name in names.split()
}


def pre_tokenizer_named(name: str) -> PreTokenizer:
    if name not in PRE_TOKENIZERS:
        raise MobileLLMError(
            f"The pre-tokenizer {name[:60]!r} (tokenizer.ggml.pre) is not supported.\n"
            "Use a recently converted file of a family that docs/text.md lists."
        )
    return PRE_TOKENIZERS[name]
