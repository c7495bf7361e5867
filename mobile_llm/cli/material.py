"""What `mobile-llm run` is given to read: files, piped input and the prompt."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from mobile_llm.apps import plain_text
from mobile_llm.cli import inputs, options, terminal
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM

PATIENCE_SECONDS = 20.0  # of embedding before the answer; no background outlives the command


class Material:
    """It is opened before the model is loaded, so that a wrong path is refused at once. The question comes last."""

    def __init__(self, question: str, flags: Mapping[str, Any]) -> None:
        from mobile_llm.apps.attachments import Attachments, Problems

        self.flags, self.attachments = flags, Attachments(Problems(terminal.notify))
        self.question = plain_text.decode(os.fsencode("" if question == "-" else question), "The prompt")
        if flags["raw"]:
            if flags["summarise"]:
                raise click.UsageError("--raw continues a text as it is, so it cannot --summarise.")
            self.text = "".join([*map(plain_text.read_text, flags["files"]), inputs.read_stdin(), self.question])
        else:
            self.attachments.add_all(flags["files"])
            self.piped = inputs.read_stdin().rstrip()
            self.text = "\n\n".join(filter(None, [self.piped, self.question]))
        if flags["summarise"] and not (self.attachments.documents or self.piped):
            raise click.UsageError("There is nothing to summarise. Name a --file, or pipe text in.")
        if not (self.text.strip() or self.attachments.documents or self.attachments.pictures):
            raise click.UsageError("There is no prompt. Give one, name a --file, or pipe text in.")

    def request(self, prompt: str) -> dict[str, Any]:
        """As a line of a batch."""
        from mobile_llm.images.sources import with_pictures

        if pictures := [picture.data for picture in self.attachments.pictures]:
            return {"messages": [{"role": "user", "content": with_pictures(prompt, pictures)}]}
        return {"prompt": prompt}

    def prompt(self, llm: "LLM", chosen: Mapping[str, Any], notify: Callable[[str], None]) -> tuple[str, list[str]]:
        """The user's message, and the sources of its passages. `chosen` are the reply's options."""
        from mobile_llm.apps.documents.consultation import consult
        from mobile_llm.apps.documents.library import Library

        attachments, system, max_tokens = self.attachments, chosen.get("system"), chosen.get("max_tokens")
        if self.flags["summarise"]:
            return attachments.summary_prompt(llm, self.question, system, chosen, terminal.progress, self.piped), []
        text, searched = attachments.compose(llm, self.text, system, max_tokens)
        if not searched:
            return text, []
        if not self.text.strip():
            raise MobileLLMError(f"{searched[0]} does not fit the context. Ask a question about it, or --summarise it.")
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]
        with contextlib.closing(Library(options.lazy_embedder(self.flags, notify))) as library:
            reading = consult(
                library,
                llm,
                messages,
                searched,
                attachments.problems,
                terminal.progress,
                question=self.question or self.text,
                max_tokens=max_tokens,
                patience=PATIENCE_SECONDS,
            )
        notify(reading.note)
        return reading.messages[-1]["content"], reading.sources
