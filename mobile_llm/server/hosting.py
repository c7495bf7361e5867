"""The listening socket, and uvicorn around the routes."""

import errno
import socket
from typing import Any
from urllib.parse import quote

import uvicorn

from mobile_llm.apps.documents.library import Library
from mobile_llm.apps.lazy_embedder import LazyEmbedder
from mobile_llm.engine.llm import LLM
from mobile_llm.errors import MobileLLMError
from mobile_llm.server.access import Gate, is_loopback
from mobile_llm.server.app import App
from mobile_llm.server.chat_routes import PAGE
from mobile_llm.server.jobs import Jobs

GRACE_SECONDS = 2  # for clients to be told of a shutdown


def listen(host: str, port: int) -> socket.socket:
    """Call it before loading the model, so that a busy port is known at once. Early clients wait."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second: a name that cannot be encoded
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise MobileLLMError(f"Port {port} is in use. Stop the program that has it, or give --port.") from None
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise MobileLLMError(f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class Server(uvicorn.Server):
    def __init__(
        self,
        llm: LLM,
        listener: socket.socket,
        key: str,
        host: str,
        embedder: LazyEmbedder | None = None,
        **defaults: Any,
    ) -> None:
        """`defaults` are the sampling options, `system` and `think` of requests that do not give their own."""
        self.listener, self.jobs = listener, Jobs()
        self.library = Library(embedder or LazyEmbedder(), lambda: bool(self.jobs.running))
        address, port = listener.getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        self.link = f"{self.url}/#key={quote(key, safe='')}"
        config = uvicorn.Config(
            Gate(App(llm, self.jobs, defaults, self.library), key, host, is_loopback(listener), PAGE),
            loop="asyncio",
            http="h11",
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
        """Afterwards no thread uses the model."""
        try:
            self.run([self.listener])
        finally:
            self.jobs.stop()
            self.jobs.join()
            self.library.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.jobs.stop()
        await super().shutdown(sockets)
