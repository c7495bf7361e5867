"""`mobile-llm bench`."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mobile_llm.cli import options, terminal
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.apps.bench.speed import Workload
    from mobile_llm.engine.llm import LLM
    from mobile_llm.weights.gguf_file import GGUFFile

SHAPE = re.compile(r"\d+(\.\d+)?[MB](-A\d+B)?", re.IGNORECASE)
MOST_TOKENS = 1 << 20
SUSTAINED_ONLY = ("csv", "power", "max_rate")
NOT_SUSTAINED = ("prompt", "tokens", "depth", "repeat", "profile", "compare", "draft")


def count(*spellings: str, least: int = 1, default: int, help: str) -> Callable[[options.Function], options.Function]:
    kind = options.Integer(least, MOST_TOKENS)
    return click.option(*spellings, type=kind, default=default, help=f"{help} Default: {default}.")


@click.command()
@click.argument("model")
@click.option("--type", help="The weights' type, for a shape. Default: Q4_0.")
@count("--prompt", "-p", default=512, help="Tokens to prefill.")
@count("--tokens", "-n", default=128, help="Tokens to decode.")
@count("--depth", "-d", least=0, default=0, help="Tokens already held when each begins.")
@count("--repeat", "-r", default=3, help="Rounds.")
@click.option("--profile", is_flag=True, help="List the time in each kernel.")
@click.option("--compare", is_flag=False, flag_value="llama-bench", metavar="[PATH]", help="Run llama-bench in turn.")
@click.option("--sustained", type=options.Number(), metavar="MINUTES", help="Generate this long, and chart the heat.")
@click.option("--csv", type=click.Path(path_type=Path), help="Save the samples of --sustained.")
@options.with_flags(options.DEVICE | options.ADAPTER | options.POWER | options.WAKE_LOCK)
@options.with_flags({"draft": options.SPECULATION["draft"]})
@options.json_option
@click.pass_context
def command(ctx: click.Context, model: str, as_json: bool, **flags: Any) -> None:
    """Measure the speed of MODEL, or of random weights in a shape: 360M, 1B, 3B, 7B, 8B or 30B-A3B."""
    from mobile_llm.power.wake_lock import wake_lock

    sustained = flags["sustained"] is not None
    for name in NOT_SUSTAINED if sustained else SUSTAINED_ONLY:
        if options.on_command_line(ctx, name):
            rule = "does not go with" if sustained else "needs"
            raise click.UsageError(f"--{name.replace('_', '-')} {rule} --sustained.", ctx)
    with wake_lock(flags["wake_lock"], terminal.notify):
        if sustained:
            from mobile_llm.cli.sustained import sustained as sustain

            with open_tuned(model_opener(model, flags["type"])(), flags) as llm:
                sustain(llm, flags["sustained"], flags["csv"], as_json)
            return

        from mobile_llm.apps.bench.speed import Workload
        from mobile_llm.cli import bench_report

        workload = Workload(flags["prompt"], flags["tokens"], flags["depth"])
        if options.on_command_line(ctx, "context") and flags["context"] < workload.context:
            raise click.UsageError(f"This benchmark needs a --context of at least {workload.context}.", ctx)
        unpaced = {"context": max(flags["context"] or 0, workload.context), "power": "fast", "max_rate": None}
        report = measure(model, workload, flags | unpaced)
    if as_json:
        terminal.echo_json(report | {"row": bench_report.row(report)})
    else:
        terminal.echo("\n".join(bench_report.lines(report)))


def open_tuned(file: "GGUFFile", flags: dict[str, Any]) -> "LLM":
    """With all its checks and tuning done, so that the figures are those of later starts, and nothing runs beside."""
    with contextlib.ExitStack() as opened:
        llm = opened.enter_context(options.open_llm(file, flags))
        llm.scheduler.session.finish_tuning()
        opened.pop_all()
    return llm


def model_opener(model: str, type: str | None) -> Callable[[], "GGUFFile"]:
    from mobile_llm.engine import supported
    from mobile_llm.models.shapes import RandomFile
    from mobile_llm.weights.gguf_file import GGUFFile

    if SHAPE.fullmatch(model) and not os.path.isfile(model):
        file = RandomFile(model, type or "Q4_0")
        return lambda: file
    if type:
        raise MobileLLMError(f"--type is for a shape, such as 1B. Name a model's type as in smollm2-360m:{type}.")
    path = supported.fetch(model, terminal.progress)
    return lambda: GGUFFile(path)


def measure(model: str, workload: "Workload", flags: dict[str, Any]) -> dict[str, Any]:
    from mobile_llm.apps.bench import drafts, kernels, llama_bench, speed
    from mobile_llm.cli import bench_report
    from mobile_llm.device import ram

    program = None if flags["compare"] is None else llama_bench.find_llama_bench(flags["compare"])
    open_file = model_opener(model, flags["type"])
    with contextlib.ExitStack() as opened:
        file = opened.enter_context(open_file())
        bench = opened.enter_context(speed.Bench(lambda: open_tuned(open_file(), flags), workload))
        graph, kv, setup = bench.llm.graph, bench.llm.kv, bench_report.describe_path(bench.llm.executable)
        if flags["profile"] and setup["backend"] == "numpy":
            raise MobileLLMError("NumPy has no kernels to profile. Use --device cpu or --device gpu.")
        read = {"weights": speed.weight_bytes(graph), "state": speed.state_bytes(graph, kv, workload)}
        report = bench_report.describe_model(file) | setup | vars(workload) | {"kv": kv, "token_bytes": read}

        report["drafts"], drafting = None, bench.llm.scheduler.speculator.model is not None

        def make_room() -> None:
            """llama.cpp maps the file and may repack it too, and its buffers are about as large again."""
            if ram.available_bytes() < 3 * sum(read.values()) + (2 << 30):
                bench.close()

        peer = None
        if program:
            terminal.progress("Trying llama-bench's settings", 0, None)
            path, threads = opened.enter_context(llama_bench.on_disk(file)), setup["threads"]
            peer = llama_bench.Peer(program, path, workload, kv, threads)
            make_room()
            peer.tune()

        rounds, theirs = [], []
        for done in range(flags["repeat"]):
            if bench_report.describe_path(bench.llm.executable) != setup:
                raise MobileLLMError("The model was loaded again on another path. Fix one with --device.")
            terminal.progress(f"Round {done + 1} of {flags['repeat']}", 0, None)
            rounds.append(bench.round())
            if flags["profile"] and done == flags["repeat"] - 1:
                report["profile"] = kernels.profile(bench)
            if peer:
                make_room()
                theirs.append(peer.speeds())
        report |= speed.figures(rounds, workload, sum(read.values()))
        if drafting:
            report["drafts"] = drafts.measure(bench.llm, workload.tokens, flags["repeat"], terminal.progress)
        return report | ({"llama_bench": peer.figures(theirs, report)} if peer else {})
