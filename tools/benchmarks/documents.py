#!/usr/bin/env python3
"""How well and how fast passages are found: documents.py recall|speed FOLDER LANGUAGE_MODEL.gguf [EMBEDDER].

recall  plants the facts of facts.tsv in a copy of the folder's text files, each after a sentence drawn at random, and
        asks for each in other words. Facts and questions are model-written. The first 100 were used to choose the
        search's constants, and the last 50 were not.
speed   times questions about the folder, which `mobile-llm index` has embedded, and counts what is embedded again.

The language model only counts tokens. Both can be interrupted, and resume.
"""

import random
import re
import resource
import statistics
import sys
import time
from pathlib import Path

from mobile_llm import LLM
from mobile_llm.apps.attachments import Problems
from mobile_llm.apps.documents import index
from mobile_llm.apps.documents.consultation import consult
from mobile_llm.apps.documents.library import Library, key_of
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
        print(
            f"embedder {name}: {sum(found[:100])} of the first 100, {sum(found[100:])} of the last 50; {tokens:.0f} tokens"
        )
        library.close()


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
    with LLM(language_model, device="numpy") as llm:
        {"recall": recall, "speed": speed}[job](Path(folder).resolve(), llm, embedder)


if __name__ == "__main__":
    main(*sys.argv[1:])
