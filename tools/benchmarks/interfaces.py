"""Seconds for the same work through Python, the command and the server, at growing sizes.

python tools/benchmarks/interfaces.py MODEL.gguf EMBEDDER.gguf VISION.gguf [FEATURE...]

Give it a cache of its own (XDG_CACHE_HOME), which it fills with documents and states.

Python and the server have their models loaded, while each command loads its own: "start" is that alone. Every text is
new, so no prompt is cached. Each figure is one run, after one at the smallest size to warm the caches.
"""

import base64
import contextlib
import functools
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import requests
from PIL import Image

from mobile_llm import LLM, Embedder
from mobile_llm.apps import batch, chats
from mobile_llm.apps.batch_output import ReplyFile
from mobile_llm.images.sources import data_url, with_pictures

MODEL, EMBEDDER, VISION = map(os.path.abspath, sys.argv[1:4])
PROGRAM = [sys.executable, "-m", "mobile_llm"]
WORDS = [word for word in " ".join(topics.values()).split() if len(word) < 16]
RANDOM = random.Random()
FEATURES = {}
opened = contextlib.ExitStack()


def feature(unit, *sizes):
    """The function prepares work of a size, and yields each interface's name and a call that does it."""
    return lambda function: FEATURES.setdefault(function.__name__, (unit, sizes, function))


def prose(words):
    starts = (RANDOM.randrange(len(WORDS) - 20) for _ in range(max(1, words // 20)))
    return "\n".join(" ".join(WORDS[start : start + 20]) + "." for start in starts)


def asking(content):
    return [{"role": "user", "content": content}]


def written(name, text):
    Path(name).write_text(text)
    return name


@functools.cache
def loaded(path=MODEL, **options):
    return opened.enter_context((Embedder if path == EMBEDDER else LLM)(path, **options))


def command(*arguments, typed=""):
    done = subprocess.run([*PROGRAM, *map(str, arguments)], input=typed, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


@functools.cache
def served(path):
    line = [*PROGRAM, "serve", path, "--port", "0"]
    server = opened.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True))
    opened.callback(server.terminate)
    _, api, key = (server.stdout.readline().split()[1] for _ in range(3))
    return api.removesuffix("/v1"), {"Authorization": f"Bearer {key}"}


def send(route, method="POST", path=MODEL, **body):
    url, headers = served(path)
    response = requests.request(method, url + route, json=body or None, headers=headers)
    if not response.ok:
        sys.exit(response.text)


def exactly(tokens):
    return {"max_tokens": tokens, "ignore_eos": True, "seed": 1}


def flags(tokens):
    return "-n", tokens, "--ignore-eos", "--seed", 1


@feature("token", 1)
def start(size):
    yield "python", lambda: LLM(MODEL).close()
    yield "command", lambda: command("run", MODEL, "Hi", *flags(size))


@feature("tokens written", 50, 500)
def reply(size):
    story = asking("Tell a long story.")
    yield "python", lambda: loaded().chat(story, **exactly(size)).read()
    yield "command", lambda: command("run", MODEL, story[0]["content"], *flags(size))
    yield "chat", lambda: command("chat", MODEL, *flags(size), typed=story[0]["content"])
    yield "server", lambda: send("/v1/chat/completions", messages=story, **exactly(size))
    yield "streamed", lambda: send("/v1/chat/completions", messages=story, stream=True, **exactly(size))
    yield "ollama", lambda: send("/api/chat", messages=story, options=exactly(size))


@feature("words read", 200, 2000)
def completion(size):
    yield "python", lambda: loaded().generate(prose(size), **exactly(1)).read()
    yield "command", lambda: command("run", MODEL, "--raw", *flags(1), typed=prose(size))
    yield "server", lambda: send("/v1/completions", prompt=prose(size), **exactly(1))


@feature("tokens written", 50, 500)
def drafts(size):
    """The model is its own drafter, so this compares only the interfaces."""
    story = asking("Tell a long story.")
    yield "python", lambda: loaded(draft=MODEL).chat(story, **exactly(size)).read()
    yield "command", lambda: command("run", MODEL, story[0]["content"], "--draft", MODEL, *flags(size))


@feature("words", 2000, 20_000)
def summaries(size):
    yield "command", lambda: command("run", MODEL, "--summarise", "-n", 50, typed=prose(size))


@feature("prompts", 16, 160, 1600)
def batches(size):
    def together():
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(lambda _: send("/v1/chat/completions", messages=asking(prose(20)), **exactly(16)), range(size))
            )

    yield (
        "python",
        lambda: [r.read() for r in loaded().chat_many([asking(prose(20)) for _ in range(size)], **exactly(16))],
    )
    source = written("in.txt", prose(20 * size))
    yield "command", lambda: command("run", MODEL, "--batch", source, "-o", chats.new_id(), *flags(16))
    yield "server", together


def schema_of(size):
    kinds = [{"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 99}, {"type": "boolean"}]
    properties = {f"field_{number}": kinds[number % 3] for number in range(size)}
    return {"type": "object", "properties": properties, "required": list(properties)}


@feature("properties", 4, 40)
def schemas(size):
    schema, question = schema_of(size), "Describe a cat as JSON."
    form = {"type": "json_schema", "json_schema": {"name": "cat", "schema": schema}}
    yield "python", lambda: loaded().chat(asking(question), schema=schema, seed=1).read()
    yield "command", lambda: command("run", MODEL, question, "--schema", written("s", json.dumps(schema)), "--seed", 1)
    yield "server", lambda: send("/v1/chat/completions", messages=asking(question), response_format=form, seed=1)


@feature("tools", 2, 20)
def tools(size):
    functions = [{"name": f"f{n}", "description": prose(20), "parameters": schema_of(2)} for n in range(size)]
    options = exactly(16) | {"tools": [{"type": "function", "function": each} for each in functions]}
    source = written("in.jsonl", json.dumps({"prompt": "Hi"} | options))
    yield "python", lambda: loaded().chat(asking("Hi"), **options).read()
    yield "command", lambda: command("run", MODEL, "--batch", source, "-o", chats.new_id())
    yield "server", lambda: send("/v1/chat/completions", messages=asking("Hi"), **options)


@feature("words searched", 30_000, 300_000)
def documents(size):

    name, question = written(f"{chats.new_id()}.txt", prose(size)), "How is a class defined?"
    files = [{"name": name, "data": base64.b64encode(prose(size).encode()).decode()}]
    yield "command", lambda: command("run", MODEL, "-f", name, question, "-n", 1)
    yield "again", lambda: command("run", MODEL, "-f", name, question, "-n", 1)
    yield "page", lambda: send("/chats", question=question, files=files, changes={"max_tokens": 1})


@feature("texts", 100, 1000)
def embeddings(size):
    text = prose(20 * size)
    yield "python", lambda: loaded(EMBEDDER).embed(text.split("\n"))
    yield "command", lambda: command("embed", EMBEDDER, typed=text)
    yield "server", lambda: send("/v1/embeddings", path=EMBEDDER, input=text.split("\n"))


@feature("megapixels", 2, 20)
def pictures(size):
    side, data = int((size * 1e6) ** 0.5), io.BytesIO()
    Image.frombytes("RGB", (200, 200), RANDOM.randbytes(120_000)).resize((side, side)).save(data, "JPEG")
    Path("photo.jpg").write_bytes(data.getvalue())
    messages = asking(with_pictures("What is this?", [data_url(data.getvalue())]))
    yield "python", lambda: loaded(VISION).chat(messages, max_tokens=1).read()
    yield "command", lambda: command("run", VISION, "-f", "photo.jpg", "What is this?", "-n", 1)
    yield "server", lambda: send("/v1/chat/completions", path=VISION, messages=messages, max_tokens=1)


@feature("words", 20_000, 200_000)
def tokenizing(size):
    messages = asking(prose(size))
    yield "python", lambda: loaded().prompt_tokens(messages)
    yield "server", lambda: send("/v1/messages/count_tokens", messages=messages)


def saved_chat(turns):
    messages = [{"role": role, "content": prose(40)} for role in ("user", "assistant") * turns]
    return chats.Chat(MODEL, messages, settings={"max_tokens": 1})


@feature("turns", 50, 500, 5000)
def resuming(size):
    """The first turn reads a full context, and the next only its own question."""

    def turn():
        messages.extend(asking("Go on."))
        (reply := loaded().chat(messages, max_tokens=1)).read()
        messages.append(reply.message)

    messages, (terminal, page) = saved_chat(size).messages, (saved_chat(size), saved_chat(size))
    chats.save(terminal)
    chats.save(page)
    for suffix in ("", " next"):
        yield f"python{suffix}", turn
        yield f"command{suffix}", lambda: command("chat", "--id", terminal.id, typed="Go on.")
        yield f"page{suffix}", lambda: send("/chats", id=page.id, question="Go on.")


@feature("chats of 10 turns", 100, 1000, 10_000)
def listing(size):
    shutil.rmtree(chats.folder(), ignore_errors=True)
    chats.folder().mkdir(parents=True)
    for number in range(size):
        chat = saved_chat(10)
        chat.rename("" if number else "zanzibar")
        chats.path_of(chat.id).write_bytes(chats.encode(chat))
    yield "command", lambda: command("chat", MODEL, typed="/chats")
    yield "page", lambda: send("/chats", "GET")
    yield "command search", lambda: command("chat", MODEL, typed="/chats zanzibar")
    yield "page search", lambda: send("/chats?words=zanzibar", "GET")
    yield "page delete", lambda: send(f"/chats/{chat.id}", "DELETE")


@feature("rows answered", 1000, 10_000, 100_000)
def batch_resuming(size):
    text, output = prose(20 * size), Path(chats.new_id())
    with contextlib.closing(ReplyFile(output, Path(MODEL), {"raw": False})) as replies:
        replies.add("", 0, {"text": prose(40)})
    row = json.loads(output.read_text())
    output.write_text("".join(json.dumps(row | {"key": each.key}) + "\n" for each in batch.parse_prompts(text, "")))
    source = written("in.txt", text)
    yield "command", lambda: command("run", MODEL, "--batch", source, "-o", output)


@feature("chunks", 2, 20)
def perplexity(size):
    text = prose(512 * size)
    ids = loaded().tokenizer.encode(text)
    yield "python", lambda: [sum(map(len, loaded().score(ids[at * 512 :][:511]))) for at in range(size)]
    yield "command", lambda: command("perplexity", MODEL, written("book.txt", text), "--chunks", size)


def main(names):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), opened:
        os.environ |= {"XDG_DATA_HOME": f"{folder}/data", "XDG_CONFIG_HOME": f"{folder}/config"}
        for name in names or FEATURES:
            unit, sizes, prepare = FEATURES[name]
            for number, size in enumerate([sizes[0], *sizes]):
                cells = []
                for interface, work in prepare(size):
                    began = time.perf_counter()
                    work()
                    cells.append(f"{interface} {time.perf_counter() - began:.3f}")
                if number:
                    print(f"{name}, {size:,} {unit}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[4:])
