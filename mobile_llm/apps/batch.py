"""Works through a file of prompts so that a kill at any moment loses and repeats nothing.

The file of replies is the only record. Each of its lines carries a `key`, made from its prompt's content, so prompts
may be added, moved or removed between runs.
"""

import collections
import contextlib
import errno
import fcntl
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mobile_llm.apps.chats import well_formed
from mobile_llm.errors import MobileLLMError
from mobile_llm.storage import cache_dir

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM
    from mobile_llm.engine.reply import Reply

FORMAT = 1
OPENING = b'{"format": 1, "key": "'  # how each of our lines begins
ROW_OPTIONS = (
    *("system", "think", "schema", "max_tokens", "temperature", "top_k", "top_p", "min_p"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "seed", "stop", "ignore_eos"),
)


@dataclass(frozen=True)
class Prompt:
    line: int
    key: str
    fields: dict[str, Any]  # the input's object


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def parse_prompts(text: str, name: str) -> list[Prompt]:
    """Every line is checked before any is answered. Equal lines are told apart by how many came before."""
    prompts = []
    seen: collections.Counter[str] = collections.Counter()
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line, parse_constant=lambda _: None)  # NaN is a table's empty cell
            fields = {"prompt": fields} if isinstance(fields, str) else fields
            content = fingerprint(fields)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep or too long")
            raise MobileLLMError(
                f'{name}, line {number}, is not JSON ({cause}).\nWrite one object a line, like {{"prompt": "Hi"}}.'
            ) from None
        if problem := fault_of(fields):
            raise MobileLLMError(f"{name}, line {number}: {problem}.")
        seen[content] += 1
        prompts.append(Prompt(number, f"{content}-{seen[content]}", fields))
    if not prompts:
        raise MobileLLMError(f'{name} has no prompts. Write one object a line, like {{"prompt": "Hi"}}.')
    return prompts


def fault_of(fields: object) -> str | None:
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        return 'each line must be an object with either "prompt" or "messages"'
    if "prompt" in fields and not (isinstance(fields["prompt"], str) and fields["prompt"].strip()):
        return '"prompt" must be text, and not empty'
    if "messages" in fields and not (fields["messages"] and well_formed("", fields["messages"])):
        return '"messages" must be a list of objects that each have a "role" and text as "content"'
    if not isinstance(fields.get("system"), str | None):
        return '"system" must be text'
    return None


def start_reply(llm: "LLM", fields: Mapping[str, Any], *, raw: bool = False, **defaults: Any) -> "Reply":
    """Begin on a "prompt" or "messages". The ROW_OPTIONS among the fields go before the defaults."""
    options = defaults | {name: fields[name] for name in ROW_OPTIONS if fields.get(name) is not None}
    for name, value in options.items():
        if isinstance(value, float) and value.is_integer():  # tables export a count as 5.0
            options[name] = int(value)
    if raw:
        if "messages" in fields or options.keys() & {"system", "think"}:
            raise MobileLLMError("--raw uses no chat template, so it takes no messages, system message or thinking.")
        return llm.generate(fields["prompt"], **options)
    messages = fields.get("messages") or [{"role": "user", "content": fields["prompt"]}]
    if (system := options.pop("system", None)) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return llm.chat(messages, drop_old_turns=False, **options)


def outcome(reply: "Reply") -> dict[str, Any]:
    """A finished reply as JSON."""
    names = ("text", "thinking", "finish_reason", "prompt_tokens", "cached_tokens", "generated_tokens")
    return {name: getattr(reply, name) for name in names} | {
        "prefill_seconds": round(reply.prefill_seconds, 4),
        "decode_seconds": round(reply.decode_seconds, 4),
    }


class ReplyFile:
    """The output, locked against a second run. `settings` is all that decides the replies but for the prompts."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        if path.exists() and not path.is_file():
            raise MobileLLMError(f"{path} is not a regular file, so a run could not resume from it. Name a file.")
        self.path = path
        self.settings = fingerprint(settings)
        with contextlib.ExitStack() as self.opened:
            self.file = self.opened.enter_context(io.FileIO(path, "a", opener=partial(os.open, mode=0o600)))
            self.lock()
            self.done = set(self.recover())
            self.close = self.opened.pop_all().close

    def lock(self) -> None:
        try:
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
                    raise
                # A file system without locks, as shared storage can be: a file of ours stands in.
                stand_in = cache_dir() / "locks" / fingerprint(os.path.realpath(self.path))
                stand_in.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(self.opened.enter_context(stand_in.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MobileLLMError(f"Another run is writing {self.path}. Let it finish, or stop it.") from None

    def recover(self) -> Iterator[str]:
        """The keys that are answered. A last line that a kill tore is cut off; anything else strange is refused."""
        whole, line = 0, b"\n"
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    row = json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    # After a flat battery the end of a file can read as zeros.
                    if not line.endswith(b"\n") and OPENING.startswith(line.rstrip(b"\0")[: len(OPENING)]):
                        self.file.truncate(whole)
                        return
                    row = {}
                if line.strip():
                    yield self.key_of(row, number)
                whole += len(line)
        if not line.endswith(b"\n"):
            self.file.write(b"\n")

    def key_of(self, row: object, number: int) -> str:
        if not isinstance(row, dict) or row.get("format") != FORMAT or not isinstance(row.get("key"), str):
            raise MobileLLMError(
                f"{self.path}, line {number}, is not a reply from a batch. Remove the line, or name another --output."
            )
        if row.get("settings") != self.settings:
            raise MobileLLMError(
                f"{self.path} has replies from another model, system message, schema or sampling flags.\n"
                "Run it again as it was begun, or name another --output."
            )
        return row["key"]

    def add(self, prompt: Prompt, reply: "Reply") -> None:
        row = {"format": FORMAT, "key": prompt.key, "settings": self.settings, "line": prompt.line}
        row |= {"id": prompt.fields["id"]} if "id" in prompt.fields else {}
        row |= outcome(reply) | {"input": prompt.fields}
        data = (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
        try:
            while data:
                data = data[self.file.write(data) :]
            os.fsync(self.file.fileno())
        except OSError as error:
            raise MobileLLMError(
                f"Cannot write {self.path}: {error.strerror}. Make room, then run the same command to go on."
            ) from None
        self.done.add(prompt.key)


def answer(llm: "LLM", prompt: Prompt, replies: ReplyFile, settings: Mapping[str, Any], while_charging: bool) -> bool:
    """Add one reply, or say why not. False if the battery is too low for more; a reply that it cut is not kept."""
    while True:
        if while_charging:
            llm.governor.wait_until_charging()
        try:
            reply = start_reply(llm, prompt.fields, **settings)
        except MobileLLMError as error:
            llm.notify(f"Line {prompt.line} is not answered: {error}")
            return True
        for _ in reply:
            if while_charging and llm.governor.readings().plugged is False:
                llm.governor.wait_until_charging()
        if reply.finish_reason != "battery":
            replies.add(prompt, reply)
            return while_charging or not llm.governor.low_battery
        if not while_charging:
            return False
