import click

from mobile_llm.cli import terminal
from mobile_llm.weights import store


@click.command("pull")
@click.argument("model")
def command(model: str) -> None:
    """Download MODEL unless it is stored, and print the path of its file.

    MODEL is a short name from `mobile-llm list --catalogue`, OWNER/REPO on Hugging Face, or a folder. Add :TYPE, such
    as :Q4_K_M, to choose a quantisation. Llama checkpoints in safetensors are converted to Q8_0, Q4_0 or F16.
    """
    path = store.resolve(model, terminal.progress)
    terminal.echo(str(path))
