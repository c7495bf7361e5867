"""The listening socket, and uvicorn around the routes."""

import asyncio
import errno
import socket
from typing import Any
from urllib.parse import quote

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from mobile_llm.apps.documents.library import Library
from mobile_llm.errors import MobileLLMError
from mobile_llm.server import body
from mobile_llm.server.access import Gate, is_loopback, url_of
from mobile_llm.server.app import App, error_response
from mobile_llm.server.chat_routes import PAGE
from mobile_llm.server.jobs import Jobs
from mobile_llm.server.models import Models

GRACE_SECONDS = 2  # for clients to be told of a shutdown
SILENT_SECONDS = 60  # after which a peer that has vanished, or takes no more bytes, is dropped


def listen(host: str, port: int) -> socket.socket:
    """Call it before loading the model, so that a busy port is known at once. Early clients wait."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second: a name that cannot be encoded
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise MobileLLMError(f"Port {port} is in use. Stop the program that has it, or give --port.") from None
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise MobileLLMError(f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit these
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", SILENT_SECONDS // 2), ("TCP_USER_TIMEOUT", SILENT_SECONDS * 1000)):
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener


class Connection(H11Protocol):
    """uvicorn would wait for ever for a first request, or for the rest of one's head."""

    request_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.expect_request()

    def on_response_complete(self) -> None:
        self.expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.request_timer:
            self.request_timer.cancel()
        super().connection_lost(exc)

    def expect_request(self) -> None:
        if self.request_timer:
            self.request_timer.cancel()
        self.request_timer = self.loop.call_later(body.PATIENCE_SECONDS, self.close_if_still, self.cycle)

    def close_if_still(self, cycle: object) -> None:
        if self.cycle is cycle:
            self.transport.close()


class Server(uvicorn.Server):
    def __init__(self, models: Models, listener: socket.socket, key: str | None, host: str, **defaults: Any) -> None:
        """`defaults` are the sampling options, `system` and `think` of requests that do not give their own."""
        self.models, self.listener, self.jobs = models, listener, Jobs()
        self.library = Library(models.embedder, lambda: bool(self.jobs.running))
        models.on_empty = self.library.close
        self.url = url_of(*listener.getsockname()[:2])
        self.link = key and f"{self.url}/#key={quote(key, safe='')}"
        app = App(models, self.jobs, defaults, self.library if key else None)
        config = uvicorn.Config(
            Gate(app, key, host, is_loopback(listener), PAGE, error_response),
            loop="asyncio",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",  # it would report each rude client
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        """Afterwards no thread uses a model."""
        try:
            self.run([self.listener])
        finally:
            self.jobs.stop()
            self.jobs.join()
            self.library.close()

    async def main_loop(self) -> None:
        freeing = asyncio.create_task(self.models.free_the_idle())
        try:
            await super().main_loop()
        finally:
            freeing.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.jobs.stop()
        await super().shutdown(sockets)
