"""Who may ask. Every app on a phone, and every web page in its browser, can reach localhost."""

import hmac
import ipaddress
import re
import secrets
import socket
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mobile_llm.errors import MobileLLMError
from mobile_llm.server.failures import Failure
from mobile_llm.storage import config_dir, replacing

KEY = re.compile(r"[!-~]{1,512}")
HOST = re.compile(r"(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d+)?")
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "manifest-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
HEADERS = [
    (b"content-security-policy", POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
CORS_HEADERS = [(b"vary", b"origin"), (b"access-control-expose-headers", b"retry-after")]
NO_KEY_BEYOND_LOOPBACK = "--no-key works only on this device's own address. Leave out --host, or use a key."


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


def chosen_key(given: str | None) -> str:
    return stored_key() if given is None else checked_key(given, "--api-key")


def url_of(address: str, port: int) -> str:
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def preflight(headers: Headers) -> Response:
    allowed = {"methods": "GET, POST, DELETE", "headers": headers.get("access-control-request-headers", "")}
    allowed["private-network"] = "true"
    answer = {f"access-control-allow-{name}": value for name, value in allowed.items()}
    return Response(status_code=204, headers=answer | {"access-control-max-age": "600"})


class Gate:
    """Checks Host, Origin and the key before anything is read, and turns every failure into an answer.

    The key lets any origin in, since no page can guess it. With no `key`, no other origin is let in.
    """

    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        host: str,
        loopback: bool,
        open_paths: Collection[str],
        answer: Callable[[Failure, str], Response],
    ) -> None:
        if key is None and not loopback:
            raise MobileLLMError(NO_KEY_BEYOND_LOOPBACK)
        self.app, self.key, self.loopback, self.open_paths, self.answer = app, key, loopback, open_paths, answer
        self.names = {"localhost", host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *added]
            await send(message)

        added, headers = HEADERS, Headers(scope=scope)
        try:
            app = self.app
            if origin := self.foreign_origin(headers):
                added = [*HEADERS, (b"access-control-allow-origin", origin.encode("latin-1")), *CORS_HEADERS]
            if origin and scope["method"] == "OPTIONS":  # a browser never sends the key with its preflight
                app = preflight(headers)
            elif self.key and not self.has_key(headers, self.key) and (origin or scope["path"] not in self.open_paths):
                message = "The key is missing or wrong. Send `Authorization: Bearer KEY`, as the server printed it."
                raise Failure(401, message, "invalid_api_key")
            await app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self.answer(Failure.of(error), scope["path"])(scope, receive, send_with_headers)

    def foreign_origin(self, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        if not self.is_ours(host):
            raise Failure(403, "The Host header names another machine. Use the address that the server printed.")
        origin = headers.get("origin", f"http://{host}")
        if origin.lower() == f"http://{host}":
            return None
        if not self.key:
            raise Failure(403, "With --no-key, pages from other origins may not use this server. Start it with a key.")
        return origin

    def has_key(self, headers: Headers, key: str) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in sent)

    def is_ours(self, host: str) -> bool:
        """Any other name could be a web site's, made to point here. An address cannot be."""
        if not (match := HOST.fullmatch(host)):
            return False
        try:
            return ipaddress.ip_address(match[1] or match[2]).is_loopback or not self.loopback
        except ValueError:
            return match[2] in self.names
