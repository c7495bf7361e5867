"""Hugging Face's listing and download routes on a loopback port, with faults on demand."""

import hashlib
import json
import select
import socket
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

Request = namedtuple("Request", "path range token")


def listed(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if path.lower().endswith((".gguf", ".safetensors")):
        entry |= {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}}
    return entry


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name, or "name@revision" -> {path: bytes}
        self.requests = []
        self.page_size = 1000
        self.link_host = self.url
        self.listing_answers = []  # (status, headers, body), each given once before the real answer
        self.download_answers = []
        self.drops = []  # the offsets at which downloads are cut off, each once
        self.redirect_to = None
        self.honours_ranges = True
        self.on_download = lambda: None
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    @property
    def downloads(self):
        return [request for request in self.requests if "/resolve/" in request.path]

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(Request(self.path, self.headers["Range"], self.headers["Authorization"]))
        listing = url.path.startswith("/api/models/")
        owner, name, _, revision, *path = map(unquote, url.path.removeprefix("/api/models")[1:].split("/"))
        at = "" if revision == "main" else f"@{revision}"
        if answers := hub.listing_answers if listing else hub.download_answers:
            self.answer(*answers.pop(0))
        elif (files := hub.repos.get(f"{owner}/{name}{at}")) is None:
            status, code = (404, "RevisionNotFound") if f"{owner}/{name}" in hub.repos else (401, "RepoNotFound")
            self.answer(status, {"X-Error-Code": code}, b"")
        elif listing:
            self.list(files, url)
        elif hub.redirect_to:
            self.answer(302, {"Location": f"{hub.redirect_to}{quote(unquote(url.path))}?signature=secret"}, b"")
        else:
            self.download(files["/".join(path)])

    def list(self, files, url):
        hub = self.server
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        entries = [{"type": "directory", "path": "folder"}, *(listed(*file) for file in files.items())]
        stop = start + hub.page_size
        link = f'<{hub.link_host}{url.path}?recursive=true&cursor={stop}>; rel="next"'
        self.answer(200, {"Link": link} if stop < len(entries) else {}, json.dumps(entries[start:stop]).encode())

    def download(self, data):
        hub = self.server
        hub.on_download()
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.honours_ranges else 0
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        stop = hub.drops.pop(0) if hub.drops else len(data)
        self.answer(206 if start else 200, headers | {"Content-Length": len(data) - start}, data[start:stop])

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class SocksProxy(ThreadingTCPServer):
    """SOCKS 5 with no authentication. Whatever IPv4 address is asked for, it connects to `hub`."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Tunnel)
        self.hub, self.tunnels = hub, 0
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()


class Tunnel(StreamRequestHandler):
    def handle(self):
        _, methods = self.rfile.read(2)
        self.rfile.read(methods)
        self.wfile.write(b"\5\0")
        assert self.rfile.read(10).startswith(b"\5\1\0\1")  # CONNECT, then the address and the port
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        self.server.tunnels += 1
        with socket.create_connection(self.server.hub.server_address) as far:
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)
