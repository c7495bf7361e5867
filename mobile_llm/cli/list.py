import dataclasses

import click

from mobile_llm.cli import terminal
from mobile_llm.cli.options import json_option
from mobile_llm.weights import catalogue, store


@click.command("list")
@click.option("--catalogue", "--catalog", "offered", is_flag=True, help="Show the short names that can be pulled.")
@json_option
def command(offered: bool, as_json: bool) -> None:
    """Show the stored models."""
    if offered:
        rows = [dataclasses.asdict(entry) for entry in catalogue.entries()]
    else:
        rows = [{"name": model.name, "size": model.size, "path": str(model.path)} for model in store.stored()]
    if as_json:
        terminal.echo_json(rows)
        return
    width = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        line = f"{row['name']:{width}}  {terminal.size(row['size']):>7}  {row.get('description', '')}"
        terminal.echo(line.rstrip())
    if not rows:
        terminal.notify("No model is stored. See `mobile-llm list --catalogue`, then `mobile-llm pull NAME`.")
    for model in [] if offered else store.unfinished():
        terminal.notify(f"Unfinished: {model.name} holds {terminal.size(model.size)}. `pull` resumes, `rm` deletes it.")
