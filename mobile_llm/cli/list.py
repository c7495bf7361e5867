import contextlib
import dataclasses
from pathlib import Path

import click

from mobile_llm.cli import terminal
from mobile_llm.cli.options import json_option
from mobile_llm.storage import cache_dir
from mobile_llm.weights import catalogue, store
from mobile_llm.weights.other_caches import CachedModel


@click.command("list")
@click.option("--catalogue", "--catalog", "offered", is_flag=True, help="Show the short names that can be pulled.")
@json_option
def command(offered: bool, as_json: bool) -> None:
    """Show the stored models, those in other programs' caches, and the space that our own caches take."""
    if offered:
        rows = [dataclasses.asdict(entry) for entry in catalogue.entries()]
    else:
        rows = [
            {"name": model.name, "size": model.size, "path": str(model.path)}
            | ({"cache": model.program} if isinstance(model, CachedModel) else {})
            for model in store.available()
        ]
    if as_json:
        terminal.echo_json(rows)
        return
    notes = [f"in {row['cache']}'s cache" if "cache" in row else row.get("description", "") for row in rows]
    cells = [(row["name"], terminal.size(row["size"]), note) for row, note in zip(rows, notes, strict=True)]
    for line in terminal.table(cells):
        terminal.echo(line)
    if not rows:
        terminal.notify("No model is stored. See `mobile-llm list --catalogue`, then `mobile-llm pull NAME`.")
    for model in [] if offered else store.unfinished():
        terminal.notify(f"Unfinished: {model.name} holds {terminal.size(model.size)}. `pull` resumes, `rm` deletes it.")
    sizes = {} if offered else {each.name: size_of(each) for each in sorted(cache_dir().glob("*"))}
    if parts := ", ".join(f"{name} {terminal.size(size)}" for name, size in sizes.items() if size >= 5e5):
        terminal.notify(f"Caches take {terminal.size(sum(sizes.values()))} ({parts}). {cache_dir()} can be deleted.")


def size_of(entry: Path) -> int:
    total = 0
    for path in (entry, *entry.rglob("*")):
        with contextlib.suppress(OSError):
            total += path.lstat().st_size if path.is_file() else 0
    return total
