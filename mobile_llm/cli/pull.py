import click

from mobile_llm.cli import terminal


@click.command("pull")
@click.argument("model")
def command(model: str) -> None:
    """Download MODEL unless it is stored, and print the path of its file.

    MODEL is a short name from `mobile-llm list --catalogue`, OWNER/REPO on Hugging Face, or a folder. Add :TYPE, such
    as :Q4_K_M, to choose a quantisation. Llama and BERT safetensors are converted to Q8_0, Q4_0 or F16.
    """
    from mobile_llm.engine import supported
    from mobile_llm.weights.gguf_file import GGUFFile

    with GGUFFile(supported.fetch(model, terminal.progress, supported.check_any)) as file:
        supported.check_any(file)
        terminal.echo(str(file.path))
