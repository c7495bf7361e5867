"""Sends a request's replies to its client, whole or as a stream, and cancels them when the client goes."""

import asyncio
import contextlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mobile_llm.server import body
from mobile_llm.server.failures import Failure, json_response
from mobile_llm.server.jobs import Jobs, wait
from mobile_llm.server.protocol import Format

GATHER_SECONDS = 0.05  # between writes to a stream: each takes a core from the model for a moment


class CompletionResponse(Response):
    def __init__(self, pool: Jobs, form: Format) -> None:
        self.pool, self.form, self.jobs = pool, form, form.jobs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.pool.submit(*self.jobs)
        sending = asyncio.create_task(self.respond(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnection can follow
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            for job in self.jobs:
                job.cancel()
            sending.cancel()
            leaving.cancel()

    @property
    def failure(self) -> Failure | None:
        return next((job.failure for job in self.jobs if job.failure), None)

    def has_begun(self) -> bool:
        return any(job.replies for job in self.jobs)

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A stream begins once the engine has taken the prompt, so that a refusal still gets its status.
        streamed = self.form.request.stream
        await wait(self.jobs, self.has_begun if streamed else None)
        if streamed and self.has_begun():
            with contextlib.suppress(TimeoutError):
                await self.stream(send)
        elif self.failure:
            raise self.failure
        else:
            await json_response(self.form.whole())(scope, receive, send)

    async def stream(self, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            async with asyncio.timeout(body.PATIENCE_SECONDS):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        jobs, form = self.jobs, self.form
        headers = [(b"content-type", form.media_type.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(form.opening())
        while not await wait(jobs, lambda: any(job.pieces for job in jobs)):
            await write(form.chunks())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(GATHER_SECONDS):
                    await wait(jobs)
        await write(form.chunks() + (form.failure(self.failure) if self.failure else form.closing()), more=False)
