"""The real server on a free loopback port, in a thread, with the official client."""

import contextlib
import json
import socket
import threading

import openai
import requests
from support.scripted import scripted_llm

from mobile_llm.server.hosting import Server, listen
from mobile_llm.server.models import Models

KEY = "test+key/&#"
HI = [{"role": "user", "content": "Hi"}]


class Served:
    def __init__(self, llm, server):
        self.llm, self.server, self.jobs, self.url = llm, server, server.jobs, server.url
        self.address = server.listener.getsockname()
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)

    def chat(self, messages=HI, **parameters):
        return self.client.chat.completions.create(model=self.llm.name, messages=messages, **parameters)

    def request(self, method, path, headers=(), **arguments):
        headers = {"Authorization": f"Bearer {KEY}", **dict(headers)}
        return requests.request(method, self.url + path, headers=headers, timeout=60, **arguments)

    def post(self, **body):
        return self.request("POST", "/v1/chat/completions", json={"messages": HI} | body)

    def raw(self, missing=0, **body):
        """A socket that has sent a chat request, less its last bytes, and has read nothing."""
        data = json.dumps({"messages": HI} | body).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(60)
        connection.connect(self.address)
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[: len(data) - missing])
        return connection


@contextlib.contextmanager
def serving(llm, embedder=None, key=KEY, open_llm=None, idle_seconds=3600, **defaults):
    """`llm` may be None, and `open_llm` loads the stored models."""
    models = Models(open_llm, embedder, idle_seconds)
    with contextlib.closing(models), listen("127.0.0.1", 0) as listener:
        for model in filter(None, (llm, embedder and embedder.model and embedder.open(embedder.model))):
            models.add(model)
        server = Server(models, listener, key, "127.0.0.1", **defaults)
        served = Served(llm, server)
        thread = threading.Thread(target=server.serve_until_stopped)
        thread.start()
        try:
            with served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join()


def scripted(*replies, **options):
    return serving(scripted_llm(*replies, **options))
