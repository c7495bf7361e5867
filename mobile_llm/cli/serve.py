"""`mobile-llm serve`: the models on this device, through several APIs and a chat page."""

import contextlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from mobile_llm.cli import options, terminal
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM
    from mobile_llm.server.models import Models

HOST, PORT = "127.0.0.1", 8080
OF_ONE_MODEL = ("mmproj", "lora", "draft")  # flags that name a file made for MODEL, and so hold for no other
key_option = click.option("--api-key", envvar="MOBILE_LLM_API_KEY", help="The server's key. Default: the stored one.")


@click.command()
@click.argument("model", required=False)
@options.with_flags(options.ADDRESS | options.IDLE)
@key_option
@click.option("--no-key", is_flag=True, help="Let in any app on this device, but no web page. There is no chat page.")
@options.conversation_options
@options.sampling_options
@options.engine_options
@options.embedder_option
@options.wake_lock_option
@click.pass_context
def command(ctx: click.Context, model: str | None, api_key: str | None, no_key: bool, **flags: Any) -> None:
    """Offer every model on this device through OpenAI's, Ollama's and Anthropic's APIs, and as a chat page.

    MODEL is loaded at once, and answers requests that name none. The system message, thinking and sampling flags are
    defaults, for requests that do not give their own. With --port 0 it takes any free port.
    """
    from mobile_llm.apps.lazy_embedder import NONE
    from mobile_llm.device import heap
    from mobile_llm.engine.loading import DEFAULT_CONTEXT
    from mobile_llm.engine.options import read_options
    from mobile_llm.power.wake_lock import wake_lock
    from mobile_llm.server import access, hosting
    from mobile_llm.server.models import IDLE_MINUTES, Models
    from mobile_llm.weights import store

    def open_llm(path: Path, is_own: bool, context: int) -> "LLM":
        own = {name: value for name, value in flags.items() if is_own or not (name in OF_ONE_MODEL and value)}
        if context > (flags["context"] or DEFAULT_CONTEXT):
            own["context"] = context
        llm = options.open_llm(str(path), own)
        llm.progress = None
        return llm

    model = model or options.read_settings().get("model")
    host, port, idle_minutes = (
        options.given(flags, [name]).get(name, default)
        for name, default in (("host", HOST), ("port", PORT), ("idle_minutes", IDLE_MINUTES))
    )
    if not host:  # to a socket, that means every address
        raise MobileLLMError("--host is empty. Give an address, or leave it out.")
    if no_key and ctx.get_parameter_source("api_key") is ParameterSource.COMMANDLINE:
        raise MobileLLMError("--no-key and --api-key disagree. Give one of them.")
    key = None if no_key else access.chosen_key(api_key)
    if not model and (named := [name for name in OF_ONE_MODEL if flags.get(name)]):
        raise MobileLLMError(f"--{named[0]} belongs to one model. Name it: `mobile-llm serve MODEL`.")
    if not (model or store.available()):
        raise MobileLLMError("No model is stored. See `mobile-llm list --catalogue`, then `mobile-llm pull NAME`.")
    read_options(options.sampling(flags), {}, 0)
    heap.use_one_arena()
    embedder = options.lazy_embedder(flags)
    models = Models(open_llm, embedder, idle_minutes * 60, "key" if key else "anyone")
    with hosting.listen(host, port) as listener, contextlib.closing(models):
        server = hosting.Server(
            models, listener, key, host, **options.given(flags, options.SAMPLING | options.CONVERSATION)
        )
        if model:
            load(models, model, flags)
        if embedder.model and embedder.model != NONE:
            models.add(embedder.open(embedder.model))
        if not access.is_loopback(listener):
            terminal.notify(f"Other devices can reach {host}, and the key and the chats travel unencrypted.")
        with (
            wake_lock(flags["wake_lock"], terminal.notify),
            store.no_downloads(),
            contextlib.suppress(KeyboardInterrupt),
        ):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup
                signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
            terminal.echo(f"Chat: {server.link or 'off'}\nAPI:  {server.url}/v1\nKey:  {key or 'none'}")
            loaded = [f"{slot.name} on {slot.model.info.gpu or 'the CPU'}" for slot in models.own]
            terminal.notify(f"Serving {', '.join([*loaded, 'any stored model on demand'])}. Ctrl-C stops it.")
            server.serve_until_stopped()


def load(models: "Models", model: str, flags: dict[str, Any]) -> None:
    """A bad file or tokenizer is refused before clients come."""
    from mobile_llm.apps import model_card
    from mobile_llm.engine import supported

    if model_card.read(supported.fetch(model, terminal.progress, supported.check_any)).is_embedder:
        models.add(models.embedder.open(model))
        return
    llm = options.open_llm(model, flags)
    models.add(llm)
    llm.generate("?")  # never read
    llm.progress = None
