"""`mobile-llm embed`."""

import os
from pathlib import Path
from typing import Any

import click

from mobile_llm.apps import plain_text
from mobile_llm.cli import inputs, options, terminal


@click.command()
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@click.option(
    "--file", "-f", "files", type=click.Path(path_type=Path), multiple=True, help="Embed each line of a text file."
)
@click.option("--kind", type=click.Choice(["query", "document"]), help="Put the model's prefix before each text.")
@click.option("--truncate", is_flag=True, help="Cut a text that is too long, rather than refuse it.")
@click.option("--dimensions", type=options.Integer(min=1), help="Keep only the first so many values.")
@click.option("--context", "-c", type=options.Integer(min=1), help="The most tokens of one text.")
@options.with_flags(options.EMBEDDER_ENGINE)
@options.json_option
def command(model: str, texts: tuple[str, ...], files: tuple[Path, ...], context: int | None, **flags: Any) -> None:
    """Print the embedding of each TEXT by MODEL, such as all-minilm, as a JSON array on a line of its own.

    With no TEXT and no file, each line of piped input is a text. --json prints one object with all the vectors.
    """
    from mobile_llm.engine.embedder import Embedder

    chosen = [plain_text.decode(os.fsencode(text), "A text") for text in texts]
    for path in files:
        chosen += lines(plain_text.read_text(path, plain_text.MAX_CORPUS_BYTES))
    if not texts and not files:
        chosen = lines(inputs.read_stdin())
    if not chosen:
        raise click.UsageError("There is no text. Give some, name a --file, or pipe lines in.")
    settings = options.given(flags, options.EMBEDDER_ENGINE)
    with Embedder(model, context=context, notify=terminal.notify, progress=terminal.progress, **settings) as embedder:
        vectors = embedder.embed(chosen, kind=flags["kind"], truncate=flags["truncate"], dimensions=flags["dimensions"])
    if flags["as_json"]:
        return terminal.echo_json({"model": embedder.name, "embeddings": vectors.tolist()})
    row = f"[{', '.join(['%.9g'] * vectors.shape[1])}]"  # nine digits tell every float32 apart
    for vector in vectors:
        terminal.echo(row % tuple(vector.tolist()))


def lines(text: str) -> list[str]:
    """Blank ones at the end are no texts. Any other is, so that each vector stays on its text's line."""
    found = text.split("\n")
    while found and not found[-1].strip():
        found.pop()
    return found
