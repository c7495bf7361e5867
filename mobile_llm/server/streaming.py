"""Brings a job's reply to its client, and withdraws the job when the client goes."""

import asyncio
import contextlib
import json
from collections.abc import Sequence

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mobile_llm.server import body
from mobile_llm.server.failures import json_response
from mobile_llm.server.formats import Format
from mobile_llm.server.protocol import Order
from mobile_llm.server.worker import Worker

GATHER_SECONDS = 0.05  # between writes to a stream: each takes a core from the model for a moment


class Delivery(Response):
    def __init__(self, worker: Worker, order: Order, form: Format) -> None:
        self.worker, self.order, self.form, self.job = worker, order, form, form.job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.worker.submit(self.job)
        sending = asyncio.create_task(self.deliver(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnection can follow
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self.worker.withdraw(self.job)
            sending.cancel()
            leaving.cancel()

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self.job
        # A stream begins once the engine has taken the prompt, so that a refusal still gets its status.
        await job.wait((lambda: job.replies) if self.order.stream else None)
        if self.order.stream and job.replies:
            with contextlib.suppress(TimeoutError):
                await self.stream(send)
        else:
            response = job.failure.response() if job.failure else json_response(self.form.whole())
            await response(scope, receive, send)

    async def stream(self, send: Send) -> None:
        async def write(events: Sequence[object], last: bytes = b"", more: bool = True) -> None:
            data = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + last
            async with asyncio.timeout(body.PATIENCE_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": more})

        job, form = self.job, self.form
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await write(form.opening())
        while not job.done:
            await job.wait(lambda: job.pieces)
            await write(form.chunks())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(GATHER_SECONDS):
                    await job.wait()
        if job.failure:
            await write([*form.chunks(), job.failure.body()], more=False)
        else:
            await write([*form.chunks(), *form.closing(self.order.include_usage)], b"data: [DONE]\n\n", more=False)
