"""`mobile-llm index`."""

import contextlib
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mobile_llm.cli import options, terminal
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.wake_lock import wake_lock

if TYPE_CHECKING:
    from mobile_llm.apps.documents.index import Index


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False), metavar="[PATH]...")
@click.option("--remove", is_flag=True, help="Forget these paths. The files stay.")
@click.option("--clear", is_flag=True, help="Delete the whole index.")
@options.embedder_option
@options.with_flags(options.EMBEDDER_ENGINE)
@options.wake_lock_option
@options.json_option
def command(paths: tuple[Path, ...], remove: bool, clear: bool, **flags: Any) -> None:
    """Index and embed files and folders ahead of questions about them, or with no PATH list those that are indexed.

    The index is a cache: -f and /file fill it too. An interrupted run resumes.
    """
    from mobile_llm.apps.documents import folders, index

    if (clear and (paths or remove)) or (remove and not paths):
        raise click.UsageError("--remove needs a PATH, and --clear takes none.")
    if clear:
        return index.remove_all()
    roots = [folders.absolute(path) for path in paths]
    with index.opened() as opened:
        if remove:
            if unknown := [root for root in roots if not opened.remove(root)]:
                raise MobileLLMError(f"{unknown[0]} is not in the index. `mobile-llm index` lists what is.")
            return
        if absent := next((path for path in paths if not (path.is_file() or path.is_dir())), None):
            raise MobileLLMError(f"{absent} is not a file or a folder. Check the path.")
        if roots:
            with wake_lock(flags["wake_lock"], terminal.notify):
                fill(opened, roots, flags)
        entries = [entry for entry in opened.entries() if entry.path in roots or not roots]
    if flags["as_json"]:
        return terminal.echo_json([entry._asdict() | {"path": str(entry.path)} for entry in entries])
    for entry in entries:
        terminal.echo(f"{entry.path}: {entry.files:,} files, {entry.passages:,} passages, {entry.embedded:,} embedded")
    if not entries:
        terminal.notify("Nothing is indexed. Run `mobile-llm index PATH`, or attach a folder with -f or /file.")


def fill(opened: "Index", roots: list[Path], flags: dict[str, Any]) -> None:
    from mobile_llm.apps.documents.library import embed_missing
    from mobile_llm.apps.lazy_embedder import OFFER

    scope = opened.update(roots, lambda problem: terminal.notify(f"Left out: {problem}"), terminal.progress)
    with contextlib.closing(options.lazy_embedder(flags)) as lazy:
        if embedder := lazy.get():
            total = opened.count(scope)
            for left in embed_missing(opened, scope, embedder, threading.Event()):
                terminal.progress("Embedding", total - left, total)
        elif not lazy.model:
            terminal.notify(f"Only words are indexed. To search by meaning too, run {OFFER}.")
