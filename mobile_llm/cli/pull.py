import click

from mobile_llm.cli import terminal
from mobile_llm.errors import MobileLLMError


@click.command("pull")
@click.argument("model")
@click.option("--mmproj", is_flag=True, help="Its vision projector too, which otherwise comes with the first picture.")
def command(model: str, mmproj: bool) -> None:
    """Download MODEL unless it is stored, and print the path of its file. Its drafter comes with it.

    MODEL is a short name from `mobile-llm list --catalogue`, OWNER/REPO on Hugging Face, or a folder. Add :TYPE, such
    as :Q4_K_M, to choose a quantisation. Llama and BERT safetensors are converted to Q8_0, Q4_0 or F16.
    """
    from mobile_llm.engine import supported
    from mobile_llm.engine.speculation.loading import fetch_assistant
    from mobile_llm.weights import companions
    from mobile_llm.weights.gguf_file import GGUFFile

    with GGUFFile(supported.fetch(model, terminal.progress, supported.check_any)) as file:
        supported.check_any(file)
        fetch_assistant(file, terminal.progress, terminal.notify)
        if mmproj and not companions.fetch(file.path, companions.MMPROJ, terminal.progress):
            raise MobileLLMError(f"{model} is stored, but has no vision projector. Look for one in another repository.")
        terminal.echo(str(file.path))
