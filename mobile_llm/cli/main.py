"""The `mobile-llm` command: finds a subcommand, and turns every failure into a line or two."""

import gc
import importlib
import os
import signal
import sys
from typing import Any, NoReturn

import click

from mobile_llm.cli import help_text, terminal
from mobile_llm.errors import MobileLLMError

# Each is `command` in the module of its name. The summaries stand here so that --help imports none of them.
COMMANDS = {
    "chat": "Talk with a model.",
    "run": "Answer one prompt, or a file of them.",
    "serve": "Offer the models to apps, and a chat page.",
    "ps": "Show what the server has loaded.",
    "embed": "Turn texts into vectors.",
    "index": "Prepare, list or forget documents.",
    "pull": "Download a model.",
    "list": "Show the stored models.",
    "show": "Describe a model.",
    "rm": "Delete a stored model.",
    "doctor": "Check the GPU driver and the sensors.",
    "tune": "Time the kernels and keep the fastest.",
    "bench": "Measure a model's speed.",
    "perplexity": "Measure how well a model predicts a text.",
}
YOUNG_OBJECTS = 50_000  # between searches for cycles: a start makes some 200,000 that last, and next to no garbage


class LazyGroup(click.Group):
    context_class = help_text.Context

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"mobile_llm.cli.{cmd_name}").command
        command.context_class = help_text.Context
        for param in command.params:
            if param.name in ("model", "words"):
                param.type = help_text.ModelName()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # click would print a blank line and "Aborted!"
            raise click.Abort from None


@click.group(cls=LazyGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mobile-llm", message="mobile-llm %(version)s")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Run GGUF language models on this phone's GPU or CPU."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def execute(arguments: list[str] | None = None) -> int:
    """Run one command line, and return its exit status."""
    try:
        status = cli.main(arguments, prog_name="mobile-llm", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0
    except click.Abort:
        terminal.progress.clear()
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 1
    except click.UsageError as error:
        message = f"{error.format_message()}\nSee `{error.ctx.command_path if error.ctx else 'mobile-llm'} --help`."
    except click.ClickException as error:
        message = error.format_message()
    except MobileLLMError as error:
        message = str(error)
    except MemoryError:
        message = "Out of memory. Close other apps, or choose a smaller model or --context."
    except OSError as error:
        message = terminal.describe(error)
    terminal.notify(f"Error: {message}")
    return 1


def main() -> NoReturn:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream: Any = getattr(sys, name) or open(os.devnull, mode)  # noqa: SIM115 - a closed stream is None
        stream.reconfigure(encoding="utf-8", errors="replace")
        setattr(sys, name, stream)
    gc.set_threshold(YOUNG_OBJECTS)
    status = execute()
    gc.freeze()  # or Python would search everything for cycles as it exits
    try:
        sys.stdout.flush()
    except OSError:  # Python would try again as it exits, and print a traceback
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
