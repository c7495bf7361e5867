"""Who may ask. Every app on a phone, and every web page in its browser, can reach localhost."""

import hmac
import ipaddress
import re
import secrets
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mobile_llm.errors import MobileLLMError
from mobile_llm.server.failures import Failure
from mobile_llm.storage import config_dir, replacing

KEY = re.compile(r"[!-~]{1,512}")
HOST = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d+)?")
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = [
    (b"content-security-policy", POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def checked_key(key: str, source: str) -> str:
    if not KEY.fullmatch(key):
        raise MobileLLMError(f"{source} is not a usable key. Give it 1 to 512 ASCII characters and no spaces.")
    return key


def stored_key() -> str:
    """Made on first use. Deleting the file gives a new one."""
    path = config_dir() / "api-key"
    try:
        if not path.exists():
            with replacing(path) as file:
                file.write(f"{secrets.token_urlsafe(24)}\n".encode())
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
        return checked_key(path.read_text("utf-8-sig", "replace").strip(), str(path))
    except OSError as error:
        raise MobileLLMError(
            f"Cannot keep the key in {path}: {error.strerror}. Mend that, or give --api-key."
        ) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Gate:
    """Checks Host, Origin and the key before anything is read, and turns every failure into an answer."""

    def __init__(self, app: ASGIApp, key: str, host: str, loopback: bool, open_paths: Collection[str]) -> None:
        self.app, self.key, self.loopback, self.open_paths = app, key.encode(), loopback, open_paths
        self.names = {"localhost", host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *HEADERS]
            await send(message)

        try:
            self.check(scope["path"], Headers(scope=scope))
            await self.app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            await Failure.of(error).response()(scope, receive, send_with_headers)

    def check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self.is_ours(host):
            raise Failure(403, "The Host header names another machine. Use the address that the server printed.")
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            raise Failure(403, "Pages from other origins may not use this server. Open its own page.")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self.key)
        if not has_key and path not in self.open_paths:
            message = "The key is missing or wrong. Send `Authorization: Bearer KEY`, as the server printed it."
            raise Failure(401, message, "invalid_api_key")

    def is_ours(self, host: str) -> bool:
        """Any other name could be a web site's, made to point here. An address cannot be."""
        if not (match := HOST.fullmatch(host)):
            return False
        try:
            return ipaddress.ip_address(match[1] or match[2]).is_loopback or not self.loopback
        except ValueError:
            return match[2] in self.names
