"""Pictures with SmolVLM-256M, beside llama.cpp and transformers. MOBILE_LLM_PEER names their folder.

python tools/benchmarks/pictures.py speed|memory|accuracy [--model Q8_0] [--mmproj Q8_0] [--avx2]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mobile_llm import LLM
from mobile_llm.device import cpu
from mobile_llm.engine.scheduler import LOOKING
from mobile_llm.storage import cache_dir

QUESTION = "Describe the picture."
REFERENCE = """
import sys, numpy, torch, transformers, PIL.Image
folder, picture, question, result = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(folder, size={"longest_edge": 1024})
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
text = processor.apply_chat_template(chat, add_generation_prompt=True)
inputs = processor(text=text, images=[PIL.Image.open(picture)], return_tensors="pt")
out = model.generate(**inputs, max_new_tokens=96, do_sample=False, output_logits=True, return_dict_in_generate=True)
numpy.savez(result, tokens=out.sequences[0], logits=torch.cat(out.logits))
"""


def scene(size):
    image = Image.linear_gradient("L").resize(size).point(lambda value: 255 - value // 4).convert("RGB")
    draw, unit = ImageDraw.Draw(image), size[0] // 16
    draw.text((unit, unit), "Bakery opens at 7", "navy", ImageFont.load_default(1.4 * unit))
    for index, colour in enumerate(["red", "green", "orange"]):
        draw.ellipse([(1 + 5 * index) * unit, 5 * unit, (5 + 5 * index) * unit, 9 * unit], colour)
    return image


def asking(path, detail="auto"):
    part = {"type": "image_url", "image_url": {"url": path, "detail": detail}}
    return [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]


def speed(peer, model, mmproj, folder):
    """From a loaded model to the first token, with the processor's own tiles on both sides."""
    scene((2048, 1536)).save(path := folder / "scene.jpg", quality=92)
    scene((64, 48)).save(small := folder / "small.jpg")
    times = []
    with LLM(model, mmproj=mmproj, device="cpu", power="fast") as llm:
        llm.chat(asking(small), max_tokens=1).read()  # the first ever picture also checks the kernels
        llm.progress = lambda label, done, total: label == LOOKING and times.append(time.perf_counter())
        began = time.perf_counter()
        (reply := llm.chat(asking(path, "high"), max_tokens=1)).read()
        first, tiles = time.perf_counter() - began, reply.tiles[1]
        tile = (times[-1] - times[0]) / tiles
        report(f"mobile-llm ({llm.executable.config.dot})", tiles, tile, reply.prompt_tokens, first)

    command = [peer / "bin/llama-mtmd-cli", "-m", model, "--mmproj", mmproj, "-p", QUESTION, "-n", "1", "-v"]
    command += ["-t", str(len(os.sched_getaffinity(0))), "--no-warmup", "--image", path]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    tiles = [int(each) / 1000 for each in re.findall(r"batch encoding done in (\d+) ms", log)]
    first, tokens = re.search(r"prompt eval time = *([\d.]+) ms / *(\d+)", log).groups()  # with the encoding
    report("llama.cpp", len(tiles), np.mean(tiles), tokens, float(first) / 1000)


def report(engine, tiles, each, tokens, first):
    print(
        f"{engine}: {tiles} tiles, {each:.3f} s each; {tokens} tokens, and the first of the reply after {first:.2f} s"
    )


def memory(peer, model, mmproj, folder):
    """In a process of its own, since making the picture takes more than reading it."""
    if not (path := os.environ.get("PICTURE")):
        scene((640, 480)).save(folder / "first.jpg")
        for progressive in (False, True):
            scene((8160, 6120)).save(path := folder / "large.jpg", quality=92, progressive=progressive)
            print("progressive:" if progressive else "baseline:", end=" ", flush=True)
            subprocess.run([sys.executable, *sys.argv], env=os.environ | {"PICTURE": str(path)}, check=True)
        return
    with LLM(model, mmproj=mmproj, device="cpu", detail="high") as llm:
        llm.chat(asking(Path(path).with_name("first.jpg")), max_tokens=1).read()  # so that the projector is loaded
        llm.chat(asking(Path(path)), max_tokens=16).read()
        cache = sum(pool.pages * pool.page_bytes for pool in llm.scheduler.session.cache.pools.values())
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    weights = model.stat().st_size + mmproj.stat().st_size
    rest = peak - weights - cache
    print(f"peak {peak / 1e6:.0f} MB = weights {weights / 1e6:.0f} + cache {cache / 1e6:.0f} + {rest / 1e6:.0f}")


def accuracy(peer, model, mmproj, folder):
    """Mean KL from transformers in float32, over its own reply."""
    scene((1200, 900)).save(path := folder / "scene.png")
    if not (reference := cache_dir() / "smolvlm-reference.npz").exists():
        reference.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([peer / "python", "-c", REFERENCE, peer / "hf/smolvlm", path, QUESTION, reference], check=True)
    with np.load(reference) as arrays, LLM(model, mmproj=mmproj, device="cpu") as llm:
        tokens, wanted, prompt = arrays["tokens"].tolist(), arrays["logits"], llm.prompt_tokens(asking(path))
        assert list(map(int, prompt)) == tokens[: -len(wanted)], "the prompts differ"
        found = llm.logits(prompt + tokens[len(prompt) : -1])[-len(wanted) :]
    wanted, found = (each - np.logaddexp.reduce(each.astype(float), axis=1)[:, None] for each in (wanted, found))
    print(f"KL {(np.exp(wanted) * (wanted - found)).sum(axis=1).mean():.5f} over {len(wanted)} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory", "accuracy"])
    parser.add_argument("--model", default="Q8_0")
    parser.add_argument("--mmproj", default="Q8_0")
    parser.add_argument(
        "--avx2", action="store_true", help="keep our kernels, but not llama.cpp, from newer instructions"
    )
    given, peer = parser.parse_args(), Path(os.environ["MOBILE_LLM_PEER"])
    if given.avx2:
        older = frozenset(each for each in cpu.features() if not re.search("512|vnni|bf16", each))
        cpu.features = lambda: older
        os.environ["XDG_CACHE_HOME"] = str(cache_dir() / "avx2")  # or later runs would remember these kernels
    files = peer / f"models/smolvlm-{given.model}.gguf", peer / f"models/mmproj-smolvlm-{given.mmproj}.gguf"
    with tempfile.TemporaryDirectory() as scratch:
        globals()[given.what](peer, *files, Path(scratch))
