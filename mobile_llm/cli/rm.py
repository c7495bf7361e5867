import click

from mobile_llm.cli import terminal
from mobile_llm.weights import store


@click.command("rm")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
def command(models: tuple[str, ...]) -> None:
    """Delete stored models, or their unfinished downloads. Files outside the store are never deleted."""
    for model in models:
        terminal.notify(f"Deleted the stored copy of {model} ({terminal.size(store.remove(model))}).")
