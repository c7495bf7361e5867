import dataclasses

import click

from mobile_llm.cli import terminal
from mobile_llm.cli.options import json_option
from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import store


@click.command("show")
@click.argument("model")
@click.option("--template", is_flag=True, help="Print only its chat template.")
@json_option
def command(model: str, template: bool, as_json: bool) -> None:
    """Describe MODEL, a name from `mobile-llm list` or a .gguf file, without loading it."""
    from mobile_llm.apps import model_card

    if (path := store.find(model)) is None:
        raise MobileLLMError(f"{model} is not on this device. See `mobile-llm list`, or pull it first.")
    card = model_card.read(path)
    if as_json:
        facts = {name: value for name, value in dataclasses.asdict(card).items() if name != "identity"}
        terminal.echo_json({"template": card.template} if template else {"path": str(path), **facts})
    elif template:
        terminal.echo(card.template)
    else:
        rows = {
            "Architecture": card.architecture,
            "Parameters": card.parameters_text,
            "Weights": f"{card.type}, {terminal.size(card.size)}",
            "Context": card.context,
            "Width": card.width,
            "Can do": ", ".join(card.capabilities),
            "Licence": card.license,
            "File": path,
        }
        terminal.echo("\n".join(f"{name:13} {value}" for name, value in rows.items() if value))
