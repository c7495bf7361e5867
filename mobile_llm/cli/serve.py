"""`mobile-llm serve`: OpenAI's API and a chat page."""

import contextlib
import signal
from typing import Any

import click

from mobile_llm.cli import options, terminal
from mobile_llm.errors import MobileLLMError


@click.command()
@click.argument("model", required=False)
@click.option("--host", default="127.0.0.1", help="The address to listen on. Default: this device only.")
@click.option("--port", type=options.Integer(0, 65535), default=8080, help="Default: 8080; 0 takes any free port.")
@click.option("--api-key", envvar="MOBILE_LLM_API_KEY", help="The key that clients send. Default: one made and stored.")
@options.conversation_options
@options.sampling_options
@options.engine_options
@options.embedder_option
@options.wake_lock_option
def command(model: str | None, host: str, port: int, api_key: str | None, **flags: Any) -> None:
    """Offer MODEL to apps through OpenAI's API, and to the browser as a chat page.

    The system message, thinking and sampling flags are defaults, for requests that do not give their own.
    """
    from mobile_llm.power.wake_lock import wake_lock
    from mobile_llm.server import access, hosting

    model = model or options.read_settings().get("model")
    if not model:
        raise MobileLLMError("No model is named. Run `mobile-llm serve MODEL`, or set `model` in config.toml.")
    if not host:  # to a socket, that means every address
        raise MobileLLMError("--host is empty. Give an address, or leave it out.")
    key = access.stored_key() if api_key is None else access.checked_key(api_key, "--api-key")
    embedder = options.lazy_embedder(flags)
    with hosting.listen(host, port) as listener, options.open_llm(model, flags) as llm, contextlib.closing(embedder):
        if embedder.model:
            embedder.get()
        llm.generate(
            "?", **options.sampling(flags)
        )  # never read: a bad tokenizer or flag is refused before clients come
        llm.progress = None
        if not access.is_loopback(listener):
            terminal.notify(f"Other devices can reach {host}, and the key and the chats travel unencrypted.")
        with wake_lock(flags["wake_lock"], terminal.notify), contextlib.suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup
                signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
            defaults = options.given(flags, options.SAMPLING | options.CONVERSATION)
            server = hosting.Server(llm, listener, key, host, embedder, **defaults)
            terminal.echo(f"Chat: {server.link}\nAPI:  {server.url}/v1\nKey:  {key}")
            terminal.notify(f"Serving {llm.name} on {llm.info.gpu or 'the CPU'}. Ctrl-C stops it.")
            server.serve_until_stopped()
