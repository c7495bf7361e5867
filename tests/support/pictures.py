"""Made-up pictures, and the tiny models that look at them. tests/models/make_projectors.py wrote those."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(__file__).parent.parent / "fixtures" / "vision"
PROJECTORS = ("idefics3", "gemma3", "gemma4v", "qwen3vl_merger", "lfm2")
SIZES = ((1003, 541), (170, 611), (37, 29))  # wide, tall and tiny
KEPT_ROWS = 24  # of a picture's embeddings


def layout_sizes():
    """Screens, photos, edge cases, and seeded ones."""
    usual = [(1080, 2400), (4000, 3000), (3000, 4000), (512, 512), (513, 512), (64, 64), (1024, 1024), (2900, 40)]
    return usual + [
        tuple(size)
        for size in np.geomspace(20, 2900, 999, dtype=int)[
            np.random.default_rng(0).integers(999, size=(60, 2))
        ].tolist()
    ]


def drawn(size, seed=0):
    """Blots of colour with some grain, so that every patch differs."""
    blots = Image.fromarray(np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)).resize(
        size, Image.BICUBIC
    )
    grain = np.random.default_rng(seed).integers(-20, 21, size=(size[1], size[0], 3))
    return Image.fromarray((np.asarray(blots) + grain).clip(0, 255).astype(np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def spread(rows):
    return rows[np.linspace(0, len(rows) - 1, KEPT_ROWS).astype(int)]


def model_path(projector):
    return FOLDER / f"{projector}.gguf"


def mmproj_path(projector):
    return FOLDER / f"mmproj-{projector}.gguf"


def expected(projector):
    with np.load(FOLDER / f"{projector}.npz") as arrays:
        return dict(arrays)


def opened(projector, **settings):
    from mobile_llm import LLM

    return LLM(model_path(projector), **{"device": "numpy", "detail": "high"} | settings)


def part_of(image, **fields):
    return {"type": "image_url", "image_url": {"url": saved(image), **fields}}


def embeddings(llm, size):
    from mobile_llm.engine.picture_tokens import spans_of

    tokens = llm.prompt_tokens([{"role": "user", "content": [part_of(drawn(size))]}])
    llm.generate(tokens, max_tokens=1).read()
    return spread(np.concatenate([span.encoding.embeddings for span in spans_of(tokens)]))


def errors(projector, **settings):
    """From transformers: of the embeddings at each size, and of the logits of a chat with two pictures."""
    from support.tiny_models import relative_error

    wanted = expected(projector)
    with opened(projector, **settings) as llm:
        found = [relative_error(embeddings(llm, size), wanted[f"embeddings{i}"]) for i, size in enumerate(SIZES)]
        tokens = llm.prompt_tokens(two_turns(*(part_of(drawn(size)) for size in SIZES[1:])))
        assert list(map(int, tokens)) == wanted["tokens"].tolist()
        logits = llm.logits(tokens)
        assert (llm.info.backend == "numpy") == (settings.get("device", "numpy") == "numpy")
        # The last token goes through the scheduler and the decode kernels.
        piece = next(llm.generate(tokens, max_tokens=1, temperature=0, logprobs=0))
        last = wanted["logits"][-1]
        decoded = abs(piece.logprob - (last[piece.token] - np.logaddexp.reduce(last)))
        return [*found, relative_error(spread(logits), wanted["logits"]), float(decoded / np.abs(last).max())]


def two_turns(first, second):
    """A chat around two parts that stand for pictures."""
    return [
        {"role": "user", "content": [first, {"type": "text", "text": "What is in the picture?"}]},
        {"role": "assistant", "content": "Blots."},
        {"role": "user", "content": [{"type": "text", "text": "And here?\n"}, second]},
    ]
