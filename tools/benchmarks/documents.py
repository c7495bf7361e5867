#!/usr/bin/env python3
"""How well and how fast passages are found: documents.py recall|fill|speed FOLDER LANGUAGE_MODEL.gguf [EMBEDDER].

recall  plants the facts of facts.tsv in a copy of the folder's text files, each after a sentence drawn at random, and
        asks for each in other words. Facts and questions are model-written, and the search was tuned on them.
fill    indexes the folder with a random vector for each sentence, which is as slow to search as a real one.
speed   times questions about the folder, after `fill`.

The language model only counts tokens. The index is kept beside the folder, so an interrupted run resumes.
"""

import random
import re
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from mobile_llm import LLM
from mobile_llm.apps.attachments import Problems
from mobile_llm.apps.documents import index
from mobile_llm.apps.documents.consultation import consult
from mobile_llm.apps.documents.library import Library, key_of
from mobile_llm.apps.documents.passages import sentences
from mobile_llm.apps.lazy_embedder import NONE, LazyEmbedder
from mobile_llm.runtime.runner import no_progress

FACTS = [line.split("\t") for line in Path(__file__).with_name("facts.tsv").read_text().splitlines()]
HOUR = 3600


def planted(folder):
    copy = folder.with_name(f"{folder.name}-planted")
    if not copy.exists():
        texts = {path: path.read_text() for path in sorted(folder.rglob("*")) if path.is_file()}
        ends = [(path, end.end()) for path, text in texts.items() for end in re.finditer(r"[a-z]\.(?=\s)", text)]
        places = random.Random(0).sample(ends, len(FACTS))
        for (path, at), (fact, _) in sorted(zip(places, FACTS, strict=True), reverse=True):
            texts[path] = f"{texts[path][:at]} {fact}{texts[path][at:]}"
        for path, text in texts.items():
            target = copy / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text)
    return copy


def read(library, llm, folder, question):
    messages = [{"role": "user", "content": question}]
    return consult(library, llm, messages, [folder], Problems(print), no_progress, patience=HOUR)


def recall(folder, llm, embedder):
    folder = planted(folder)
    for name in (NONE, embedder):
        library = Library(LazyEmbedder(name, device="cpu", power="fast"))
        prompts = [read(library, llm, folder, question).messages[-1]["content"] for _, question in FACTS]
        found = [fact in prompt for (fact, _), prompt in zip(FACTS, prompts, strict=True)]
        tokens = statistics.mean(len(llm.tokenizer.encode(prompt)) for prompt in prompts)
        fifties = [sum(found[start : start + 50]) for start in range(0, len(found), 50)]
        print(f"embedder {name}: {sum(found)} of {len(found)} ({fifties} of each 50), in {tokens:.0f} tokens")
        library.close()


def fill(folder, llm, embedder):
    rng, model = np.random.default_rng(0), LazyEmbedder(embedder, device="numpy").get()

    def drawn(text):
        vectors = rng.random((len(sentences(text)), model.width), np.float32) - 0.5
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    with index.opened() as opened:
        start = time.process_time()
        scope = opened.update([folder], print, no_progress)
        print(f"Words are indexed in {time.process_time() - start:.1f} s of one core")
        missing = opened.unembedded(scope, key_of(model))
        for first in range(0, len(missing), 1000):
            found = opened.fetch(missing[first : first + 1000])
            opened.add_vectors(key_of(model), {id: drawn(each.passage.text) for id, each in found.items()})
    print(f"The index has {index.index_path().stat().st_size / 1e6:.0f} MB")


def speed(folder, llm, embedder):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    llm.prompt_tokens([{"role": "user", "content": ""}])
    before, library, seconds = peak(), Library(LazyEmbedder(embedder, device="cpu", power="fast")), []
    with index.opened() as opened:
        scope = opened.update([folder], print, no_progress)
        start = time.perf_counter()
        key = key_of(library.embedder.get())
        print(f"The embedder loads in {time.perf_counter() - start:.2f} s")
        print(f"{opened.count(scope):,} passages, {len(opened.unembedded(scope, key)):,} to embed")
    for _, question in FACTS[:20]:
        start = time.perf_counter()
        read(library, llm, folder, question)
        seconds.append(time.perf_counter() - start)
    print(f"A question: first {seconds[0]:.2f} s, median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s")
    print(f"Peak memory: {peak():.0f} MB, of which {before:.0f} MB before the search")
    library.close()


def main(job, folder, language_model, embedder="all-minilm"):
    index.index_path = lambda: Path(f"{Path(folder).resolve()}-index", f"index-{index.VERSION}.sqlite")
    with LLM(language_model, device="numpy") as llm:
        {"recall": recall, "fill": fill, "speed": speed}[job](Path(folder).resolve(), llm, embedder)


if __name__ == "__main__":
    main(*sys.argv[1:])
