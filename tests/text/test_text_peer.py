"""Against llama.cpp's vectors and tokenizer, and transformers' rendering of real templates."""

import json
import os
import random
import subprocess
from functools import cache
from pathlib import Path

import pytest
from support.text_files import TOOLS, open_template

from mobile_llm.text.chat_template import ChatTemplate
from mobile_llm.text.pre_tokenizer import PRE_TOKENIZERS
from mobile_llm.text.stream import ReplyStream
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights.gguf_file import GGUFFile

PEER = Path(os.environ.get("MOBILE_LLM_PEER", ""))
MODELS = PEER / "llama.cpp" / "models"
pytestmark = [pytest.mark.slow, pytest.mark.skipif("MOBILE_LLM_PEER" not in os.environ, reason="needs llama.cpp")]

SEPARATOR = "\n__ggml_vocab_test__\n"
VOCABULARIES = [
    "llama-spm",
    "llama-bpe",
    "qwen2",
    "qwen35",
    "gemma-4",
    "phi-3",
    "gpt-2",
    "refact",
    "deepseek-coder",
    "command-r",
    "mpt",
    "starcoder",
]


def ask_peer(script, question):
    command = [PEER / "python", "-c", f"import json, sys\nquestion = json.load(sys.stdin)\n{script}"]
    done = subprocess.run(command, input=json.dumps(question), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_vectors(name):
    path = MODELS / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_gguf(path)
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text


LLAMA_CPP = """
from llama_cpp import Llama
overrides = {"tokenizer.ggml.pre": question["pre"]} if question["pre"] else None
model = Llama(question["path"], vocab_only=True, verbose=False, kv_overrides=overrides)
print(json.dumps([model.tokenize(text.encode(), add_bos=False, special=True) for text in question["texts"]]))
"""


@pytest.mark.parametrize(
    ("name", "pre"),
    [(name, None) for name in VOCABULARIES[:-1]] + [("llama-bpe", pre) for pre in PRE_TOKENIZERS],
)
def test_random_text_as_llama_cpp(name, pre):
    path = MODELS / f"ggml-vocab-{name}.gguf"
    with GGUFFile(path) as file:
        if pre:
            file.metadata["tokenizer.ggml.pre"] = pre
        tokenizer = Tokenizer(file)
    atoms = [*"     \n\n\r\t'./>!_0123456789aeAZ", "the", "The", "HTTP", "'s", "'LL", "</", "> </", "\u00a0", "\u3000"]
    atoms += ["你好", "🙂", "½", "٣", "नमस्ते", "e\u0301", "\u200d", "\x1c", "\x85", "▁", *list(tokenizer.control)[:4]]
    if (
        not pre or "{Lu}" not in PRE_TOKENIZERS[pre].pattern
    ):  # llama.cpp's form of these rules knows the case of ASCII letters only
        atoms += ["É", "é", "Привет"]
    if "deepseek-coder" in (
        name,
        pre,
    ):  # its range of ideographs holds this space, which llama.cpp replaces before matching
        atoms.remove("\u3000")
    rng = random.Random(1)
    texts = ["".join(rng.choices(atoms, k=rng.randrange(1, 40))) for _ in range(600)]
    texts += [atom * 300 for atom in (" ", "\n", "a", "ab", "9", "=")]
    expected = ask_peer(LLAMA_CPP, {"path": str(path), "pre": pre, "texts": texts})
    for text, ids in zip(texts, expected, strict=True):
        assert tokenizer.encode(text, special=True) == ids, repr(text)


def test_end_tokens():
    for name, expected in {
        "gemma-4": {"<eos>", "<turn|>", "<|tool_response>"},
        "phi-3": {"<|endoftext|>", "<|end|>", "</s>"},
        "qwen2": {"<|endoftext|>", "<|im_end|>"},
        "llama-bpe": {"<|end_of_text|>", "<|eot_id|>"},
    }.items():
        tokenizer = Tokenizer.from_gguf(MODELS / f"ggml-vocab-{name}.gguf")
        assert {tokenizer.decode([token]) for token in tokenizer.end_tokens} == expected


TRANSFORMERS = """
from transformers.utils.chat_template_utils import render_jinja_template
def render(source, case):
    try:
        return render_jinja_template(
            conversations=[case["messages"]], tools=case.get("tools"), chat_template=source, add_generation_prompt=True,
            bos_token="<|endoftext|>", eos_token="<|im_end|>", **case.get("switches", {}))[0][0]
    except Exception as error:
        return f"refused: {error}"
print(json.dumps({name: {key: render(source, case) for key, case in question["cases"].items()}
                  for name, source in question["sources"].items()}))
"""
SYSTEM = {"role": "system", "content": "Be <b>brief</b> [1]."}
USER = {"role": "user", "content": " Weather in Zürich? a[0] < 3\n"}
ARGUMENTS = {"city": "Zürich <1>", "days": 3, "exact": True, "tags": ["a", "[b]"]}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": '{"degrees": [21]}'}
CASES = {
    "one turn": {"messages": [USER]},
    "turns": {"messages": [USER, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSunny."}, USER]},
    "think": {"messages": [USER], "switches": {"enable_thinking": True, "thinking": True}},
    "no think": {"messages": [USER], "switches": {"enable_thinking": False, "thinking": False}},
    "system": {"messages": [SYSTEM, USER]},
    "tools": {"messages": [SYSTEM, USER], "tools": TOOLS},
    "calls": {"messages": [USER, CALLING, RESULT], "tools": TOOLS},
}
# Each template, and the cases that it cannot express, or where thinking is closed for it.
TEMPLATES = {
    "meta-llama-Llama-3.1-8B-Instruct": [],
    "meta-llama-Llama-3.2-3B-Instruct": [],
    "Qwen-Qwen2.5-7B-Instruct": [],
    "Qwen-Qwen3-0.6B": [],
    "Qwen3-Coder": [],
    "Qwen3.5-4B": [],
    "google-gemma-2-2b-it": ["system", "tools", "calls"],
    "google-gemma-4-31B-it": [],
    "LFM2-8B-A1B": ["calls"],
    "LFM2.5-Instruct": ["calls"],
    "LFM2.5-8B-A1B": [],
    "microsoft-Phi-3.5-mini-instruct": ["tools", "calls"],
    "HuggingFaceTB-SmolLM3-3B": ["tools", "calls"],
    "ibm-granite-granite-3.3-2B-Instruct": ["calls"],
    "ibm-granite-granite-4.0": [],
    "ibm-granite-granite-4.1": [],
    "mistralai-Mistral-Nemo-Instruct-2407": [],
    "mistralai-Ministral-3-14B-Reasoning-2512": ["no think"],
    "Mistral-Small-3.2-24B-Instruct-2506": [],
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ["one turn", "turns", "think", "no think", "system"],
}


def source_of(name):
    return (MODELS / "templates" / f"{name}.jinja").read_text()


@cache
def rendered_by_transformers():
    return ask_peer(TRANSFORMERS, {"sources": {name: source_of(name) for name in TEMPLATES}, "cases": CASES})


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates_render_as_in_transformers(name, tmp_path):
    template, tokenizer = open_template(tmp_path, source_of(name), user_defined=["<think>", "</think>"])
    for key, expected in rendered_by_transformers()[name].items():
        if key in TEMPLATES[name]:
            continue
        case = CASES[key]
        options = {"tools": case.get("tools"), "think": case.get("switches", {}).get("thinking")}
        assert template.render(case["messages"], **options) == expected, key
        assert template.encode(case["messages"], **options) == tokenizer.encode(expected, special=True), key


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_as_the_template_writes_it_is_read_back(name, tmp_path):
    source = source_of(name)
    control = [marker for marker in ("<|tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>") if marker in source]
    template, tokenizer = open_template(tmp_path, source, control=control)
    prompt = template.render([USER], tools=TOOLS)
    whole = template.render([USER, CALLING], tools=TOOLS, add_generation_prompt=False)
    shared = next((at for at, character in enumerate(prompt) if whole[at] != character), len(prompt))
    reply = whole.split("model\n")[-1] if "gemma-4" in name else whole[shared:]
    stream = ReplyStream(tokenizer, chat_prompt=[], tools=TOOLS)
    ids = tokenizer.encode(reply.split("<|eot_id|>")[0].split("<|end_of_text|>")[0], special=True)
    calls = [call for delta in [*map(stream.push, ids), stream.finish()] for call in delta.tool_calls]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", ARGUMENTS)], reply


def test_smollm2_as_its_own_tokenizer_and_template():
    messages = [{"role": "user", "content": Path(__file__).read_text().replace("<|", "< |") + "\x04 12  ½\n\n"}]
    script = """
from tokenizers import Tokenizer
from transformers import AutoTokenizer
text = AutoTokenizer.from_pretrained(question["folder"]).apply_chat_template(
    question["messages"], add_generation_prompt=True, tokenize=False)
# AutoTokenizer leaves out the rule for digits that tokenizer.json has.
print(json.dumps(Tokenizer.from_file(question["folder"] + "/tokenizer.json").encode(text).ids))
"""
    expected = ask_peer(script, {"folder": str(PEER / "hf" / "135M"), "messages": messages})
    with GGUFFile(PEER / "models" / "smollm2-135M-Q8_0.gguf") as file:
        assert ChatTemplate(file, Tokenizer(file)).encode(messages) == expected
