#!/usr/bin/env python3
"""Embedding speed beside llama.cpp: embeddings.py MODEL.gguf [LANGUAGE_MODEL.gguf].

One text of 256 tokens and a thousand sentences, from text to vectors; the best of several runs. With a language model
to start it with, through the server too. llama.cpp is called in-process by the Python of MOBILE_LLM_PEER.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def best_seconds(work, times):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(times))


def timed(embed, jobs):
    embed(jobs["one text"])
    return {
        name: best_seconds(lambda texts=texts: embed(texts), 2 if len(texts) > 1 else 15)
        for name, texts in jobs.items()
    }


def llama_cpp_seconds(model, jobs):
    """In the peer's Python. Its C API is used directly, so that the bindings' copying is not counted."""
    import llama_cpp as api
    import numpy as np

    threads = len(os.sched_getaffinity(0))
    api.llama_backend_init()
    llm = api.Llama(model, embedding=True, n_ctx=512, verbose=False)
    settings = api.llama_context_default_params()
    settings.embeddings = settings.kv_unified = True
    settings.n_ctx = settings.n_batch = settings.n_ubatch = 512
    settings.n_seq_max, settings.n_threads, settings.n_threads_batch = 64, threads, threads
    context, batch, width = (
        api.llama_init_from_model(llm.model, settings),
        api.llama_batch_init(512, 0, 1),
        llm.n_embd(),
    )

    def run(sequences):
        batch.n_tokens = 0
        for number, ids in enumerate(sequences):
            for position, token in enumerate(ids):
                at, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.logits[at] = token, position, 1, True
                batch.seq_id[at][0] = number
        assert api.llama_decode(context, batch) == 0
        rows = (api.llama_get_embeddings_seq(context, number) for number in range(len(sequences)))
        return [np.ctypeslib.as_array(row, [width]).copy() for row in rows]

    def embed(texts, most):
        together = []
        for ids in (llm.tokenize(text.encode()) for text in texts):
            if together and (sum(map(len, together)) + len(ids) > most or len(together) == 64):
                run(together)
                together = []
            together.append(ids)
        run(together)

    # Its attention spans the whole batch, so short texts may be faster in smaller ones.
    trial = jobs["1000 sentences"][:100]
    most = min((64, 128, 256, 512), key=lambda most: best_seconds(lambda: embed(trial, most), 1))
    return timed(lambda texts: embed(texts, most), jobs)


def server_seconds(model, language_model, jobs):
    import requests

    line = [sys.executable, "-m", "mobile_llm", "serve", language_model, "--embedder", model, "--device", "cpu"]
    with subprocess.Popen(
        [*line, "--port", "0", "--api-key", "k", "--power", "fast"], stdout=subprocess.PIPE
    ) as server:
        try:
            url = re.search(r"http://[\d.:]+", server.stdout.readline().decode())[0] + "/v1/embeddings"
            session = requests.Session()
            session.headers["Authorization"] = "Bearer k"
            return timed(lambda texts: session.post(url, json={"input": texts}).json()["data"], jobs)
        finally:
            server.terminate()


def main(model, language_model=None):
    from mobile_llm import Embedder

    prose = " ".join((ROOT / "tools/benchmarks/prose.txt").read_text().split())
    pages = " ".join(" ".join(path.read_text().split()) for path in sorted(ROOT.glob("docs/*.md")))
    found = [each for each in re.split(r"(?<=[.?!]) ", f"{prose} {pages}") if 20 < len(each) < 160]
    with Embedder(model, device="cpu", power="fast") as embedder:
        words = prose.split()
        count = max(n for n in range(300) if len(embedder.tokenize([" ".join(words[:n])])[0]) <= 256)
        jobs = {"one text": [" ".join(words[:count])], "1000 sentences": (found * 9)[:1000]}
        tokens = {name: sum(map(len, embedder.tokenize(texts))) for name, texts in jobs.items()}
        results = {"Python": timed(embedder.embed, jobs)}
    if language_model:
        results["server"] = server_seconds(model, language_model, jobs)
    line = [Path(os.environ["MOBILE_LLM_PEER"], "python"), __file__, "--peer", model]
    results["llama.cpp"] = json.loads(
        subprocess.run(line, input=json.dumps(jobs), text=True, capture_output=True, check=True).stdout
    )
    for name, count in tokens.items():
        for engine, seconds in results.items():
            ratio = results["llama.cpp"][name] / seconds[name]
            print(f"{name} ({count} tokens), {engine}: {count / seconds[name]:,.0f} tok/s, {ratio:.2f}x")


if __name__ == "__main__":
    if sys.argv[1] == "--peer":
        json.dump(llama_cpp_seconds(sys.argv[2], json.load(sys.stdin)), sys.stdout)
    else:
        main(*sys.argv[1:])
