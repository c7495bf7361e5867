"""`mobile-llm perplexity`, by llama-perplexity's method so that the two can be compared."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mobile_llm.apps import plain_text
from mobile_llm.cli import options, terminal
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM

DEFAULT_CONTEXT = 512
CUT_TOKENS = 64  # the last of a text that is cut short may not be those of the whole


@click.command()
@click.argument("model")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--context", "-c", type=options.Integer(min=4), default=DEFAULT_CONTEXT, help="Tokens a chunk. Default: 512."
)
@click.option("--chunks", type=options.Integer(min=1), help="Stop after this many chunks.")
@options.with_flags(
    {name: flag for name, flag in (options.DEVICE | options.ADAPTER | options.POWER).items() if name != "context"}
)
@options.json_option
def command(model: str, file: Path, chunks: int | None, as_json: bool, **flags: Any) -> None:
    """Measure how well MODEL predicts the text in FILE. Lower is better.

    The text is cut into chunks. Each is read from an empty context, and its second half is scored.
    """
    text = plain_text.read_text(file, plain_text.MAX_CORPUS_BYTES).removesuffix("\n")
    context = flags["context"]
    with options.open_llm(model, flags) as llm:
        bos = llm.tokenizer.with_bos([])
        tokens = bos + first_tokens(llm, text, chunks * context if chunks else len(text))
        if len(tokens) < context:
            raise MobileLLMError(
                f"{file} has {len(tokens)} tokens, and one chunk takes {context}. Use more text, or a lower --context."
            )
        chunks = min(len(tokens) // context, chunks or len(tokens))
        llm.progress = None
        count, total, squares = 0, 0.0, 0.0
        for index in range(chunks):
            terminal.progress("Scoring", index, chunks)
            if index and llm.governor.low_battery:
                raise MobileLLMError(f"The battery is low, after {index} of {chunks} chunks. Plug in, or use --chunks.")
            for loss in second_half_losses(llm, bos + tokens[index * context + len(bos) : (index + 1) * context]):
                count, total, squares = count + 1, total + loss, squares + loss * loss
        terminal.progress("Scoring", chunks, chunks)
    mean = total / count
    perplexity = math.exp(min(mean, 700))
    error = perplexity * math.sqrt(max(squares / count - mean * mean, 0) / max(count - 1, 1))
    if as_json:
        report = {"perplexity": perplexity, "error": error, "tokens": count, "chunks": chunks, "context": context}
        terminal.echo_json(report)
    else:
        terminal.echo(f"Perplexity {perplexity:.4f} ± {error:.4f}\n{count} tokens scored, in {chunks} × {context}")


def first_tokens(llm: "LLM", text: str, count: int) -> list[int]:
    """At least `count`, if the text has them. The rest of a large one is not tokenized."""
    size = 8 * count
    while len(tokens := llm.tokenizer.encode(text[:size], special=False)) < count + CUT_TOKENS and size < len(text):
        size *= 2
    return tokens


def second_half_losses(llm: "LLM", chunk: list[int]) -> list[float]:
    """-ln p(next token) at each position from the middle on. Only a few rows of logits exist at a time."""
    import numpy as np

    rows = (row for block in llm.score(chunk[:-1]) for row in block)
    losses = []
    for position, logits in enumerate(rows):
        if position >= len(chunk) // 2:
            shifted = logits - logits.max()
            losses.append(math.log(np.exp(shifted).sum(dtype=np.float64)) - float(shifted[chunk[position + 1]]))
    return losses
