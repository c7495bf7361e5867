"""A loaded model: the package's front door."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mobile_llm.device import ram
from mobile_llm.engine import saved, scoring, supported, turns
from mobile_llm.engine.generation import Generation
from mobile_llm.engine.loading import DEFAULT_CONTEXT as DEFAULT_CONTEXT
from mobile_llm.engine.loading import load_model
from mobile_llm.engine.options import (
    COUNT,
    SWITCH,
    Options,
    Rule,
    check,
    number,
    one_of,
    read_ids,
    read_options,
    recommended,
    whole,
)
from mobile_llm.engine.pieces import Detokenizer
from mobile_llm.engine.prompt_cache import Entry
from mobile_llm.engine.reply import Reply, wait_any
from mobile_llm.engine.sampling import Sampler
from mobile_llm.engine.scheduler import Scheduler
from mobile_llm.engine.session import Listeners, Session
from mobile_llm.engine.speculation.loading import DraftSource, Given, fetch_assistant
from mobile_llm.engine.speculation.speculator import Speculator
from mobile_llm.engine.thinking import MarkerTokens, ThinkingGate
from mobile_llm.engine.turns import Messages, PromptTooLongError
from mobile_llm.engine.vision import Vision
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Floats, KVType
from mobile_llm.images.tiles import DETAILS, Detail
from mobile_llm.power.governor import Governor
from mobile_llm.runtime.executable import Executable, Info
from mobile_llm.selection.loader import Loader
from mobile_llm.selection.request import Request
from mobile_llm.text.chat_template import ChatTemplate
from mobile_llm.text.markers import THINKING
from mobile_llm.text.messages import clean_messages, clean_tools, prefill_text
from mobile_llm.text.stream import ReplyStream
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights.gguf_file import GGUFFile

if TYPE_CHECKING:
    from mobile_llm.text.schema import Constraint, Vocabulary

LONGEST_CONTROL = 64  # characters in the spelling of a control token
SAVED_ENTRIES = 3  # the chat, and its checkpoints before and after the last question
REMEMBERED_CUTS = 16  # one for each chat that has outgrown the context
Tools = Sequence[Mapping[str, Any]]
PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike))
DRAFT = Rule("a name, a path or False", lambda value: value is False or isinstance(value, str | os.PathLike))
NAME = Rule("a string", lambda value: isinstance(value, str))


class LLM:
    """`model` is a short name, the path of a .gguf file, "owner/repo:Q4_K_M", or an open file, which is closed with it.

    `notify(text)` takes one-line notices, which otherwise go to the "mobile_llm" logger; `progress(label, done, total)`
    follows downloads, loading and long prompts.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | GGUFFile,
        *,
        device: str = "auto",
        kernels: str | None = None,
        context: int | None = None,
        kv: KVType = "f16",
        mmproj: str | os.PathLike[str] | None = None,
        detail: Detail = "auto",
        memory: float | None = None,
        lora: str | os.PathLike[str] | None = None,
        speculate: bool = True,
        draft: Given = None,
        power: str = "balanced",
        max_temp: float | None = None,
        min_battery: float | None = None,
        max_rate: float | None = None,
        ignore_memory: bool = False,
        notify: Callable[[str], None] | None = None,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        check("model", model, Rule("a name or a path", lambda value: isinstance(value, str | os.PathLike | GGUFFile)))
        supported.check_settings(device, kernels, context, ignore_memory, notify, progress)
        check("kv", kv, one_of("f16", "q8_0", "q4_0"))
        check("mmproj", mmproj, PATH, optional=True)
        check("lora", lora, PATH, optional=True)
        check("memory", memory, Rule("a number of MB, above 0", number(1e-6, 1e9)), optional=True)
        check("detail", detail, one_of(*DETAILS))
        check("speculate", speculate, SWITCH)
        check("draft", draft, DRAFT, optional=True)
        self.speculate, self.kv = speculate, kv
        self._listeners = listeners = Listeners(notify or logging.getLogger("mobile_llm").warning, progress)
        self._cuts: list[turns.Cut] = []

        with contextlib.ExitStack() as opened:
            self.governor = Governor(power, max_temp, min_battery, max_rate, notify=listeners.notify)
            opened.callback(self.governor.close)
            settings = {
                "device": device,
                "kernels": kernels,
                "kv": kv,
                "ignore_memory": ignore_memory,
                "memory": memory,
            }
            file, loaded, loader, executable, downloaded = load_model(
                model,
                context and int(context),
                settings,
                self._loader,
                listeners.progress,
                opened,
                adapter=lora,
                mmproj_given=mmproj is not None,
            )
            is_file = isinstance(model, GGUFFile) or os.path.isfile(os.path.expanduser(model))
            self._file, self.path, self.name = file, file.path, file.path.stem if is_file else str(model)
            self.graph, self.vocabulary, self.context = loaded.graph, loaded.graph.vocabulary, executable.context
            self.defaults = recommended(file.metadata)
            self._session = Session(loader, executable, self.governor, listeners)
            self.vision = Vision(loaded, file.path, self.context, mmproj, detail, listeners.progress)
            if downloaded and draft is None:
                fetch_assistant(file, listeners.progress, listeners.notify)
            drafts = DraftSource(listeners)
            drafts.open(draft if speculate else draft or False, file, self.graph, self.context, opened)
            speculator = Speculator(self._session, loader.request.graph, drafts)  # which says whether experts stream
            self.scheduler = Scheduler(self._session, self.vision, speculator)
            self._opened = opened.pop_all()
        try:
            self.scheduler.speculator.follow_device()
            if mmproj is not None:
                self.vision.open()
        except BaseException:
            self.close()
            raise
        if self.context > loaded.trained_context:
            self.notify(f"The model was trained on {loaded.trained_context} tokens; past them its replies get worse.")

    @property
    def notify(self) -> Callable[[str], None]:
        return self._listeners.on_notice

    @notify.setter
    def notify(self, callback: Callable[[str], None]) -> None:
        self._listeners.on_notice = callback

    @property
    def progress(self) -> Callable[[str, int, int], None] | None:
        return self._listeners.on_progress

    @progress.setter
    def progress(self, callback: Callable[[str, int, int], None] | None) -> None:
        self._listeners.on_progress = callback

    @property
    def executable(self) -> Executable:
        return self._session.executable

    @property
    def info(self) -> Info:
        """What the model runs on now, and why."""
        return self.executable.info

    @property
    def drafters(self) -> list[str]:
        """The names of those in use."""
        return [drafter.name for drafter in self.scheduler.speculator.drafters] if self.speculate else []

    @property
    def context_used(self) -> int:
        """By the reply that started last."""
        return len(self.scheduler.latest())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self.scheduler.check_open()
        tokenizer = Tokenizer(self._file)
        if len(tokenizer) > self.vocabulary:
            raise MobileLLMError(
                f"{self.path} has {len(tokenizer)} tokens, but weights for {self.vocabulary}. Download another file."
            )
        return tokenizer

    def chat(
        self,
        messages: Messages,
        *,
        think: bool | None = None,
        thinking_budget: int | None = None,
        tools: Tools | None = None,
        drop_old_turns: bool = True,
        max_context: int | None = None,
        **options: Any,
    ) -> Reply:
        """Reply to messages in OpenAI's shape. Always pass the whole chat: only what is new is read."""
        chosen, context = self._options(options), self._context_within(max_context)
        check("drop_old_turns", drop_old_turns, SWITCH)
        check("think", think, SWITCH, optional=True)
        check("thinking_budget", thinking_budget, COUNT, optional=True)
        if chosen.schema is not None:  # it thinks first only if it is asked to, and has not begun its answer
            think = bool(think) and not prefill_text(messages)
        if think and not self._template.can_think:
            self.notify("This model has no thinking mode, so it answers at once.")
        constraint = self._constraint(chosen, prefill_text(messages))
        cleaned = clean_messages(messages)
        self._refuse_if_huge(
            str(clean_tools(tools)), *(each["content"] for each in cleaned if each["role"] == "system")
        )
        self._refuse_if_huge(*(each["content"] for each in (cleaned[-1:] if drop_old_turns else cleaned)))
        encode = partial(self.prompt_tokens, think=think, tools=tools)
        if drop_old_turns:
            room = context // 4 if chosen.max_tokens is None else min(chosen.max_tokens, context // 2)
            prompt, cut, dropped, superseded = turns.fit(messages, encode, context, max(room, 1), self._cuts)
        else:
            prompt, cut, dropped, superseded = encode(messages), turns.Cut(), 0, None
        begun = self._template.prefill(messages, think=think, tools=tools)
        if constraint:
            stream = ReplyStream(self.tokenizer, (), prompt if think else None, None, begun, verbatim=True)
        else:
            stream = ReplyStream(self.tokenizer, chosen.stop, prompt, tools, begun)
        generation = self._generation(prompt, chosen, self.tokenizer, constraint, stream, context)
        if think is False and not constraint and not begun:  # the prompt only asks, and a model may think all the same
            spellings = (self.tokenizer.encode(marker, special=True) for marker in THINKING)
            if openings := [ids[0] for ids in spellings if len(ids) == 1]:
                generation.sampler.ban_opening(openings, self.tokenizer.piece)
            thinking_budget = 0  # a marker of several tokens cannot be banned, so its block is closed at once
        if think if constraint else thinking_budget is not None:
            opening = self._template.thinking_opening(tools) if constraint else None
            generation.sampler.gate = ThinkingGate(
                self._marker_tokens, self.tokenizer.end_tokens, stream.awaited_closing, thinking_budget, opening
            )
        if superseded is not None:
            self.notify(f"The context ({context} tokens) is full: the {dropped} oldest messages are left out.")
            generation.supersedes, self._cuts = superseded, [*self._cuts, cut][-REMEMBERED_CUTS:]
        return Reply(generation, self.scheduler, dropped)

    def chat_many(self, chats: Sequence[Messages], **options: Any) -> list[Reply]:
        """A started reply to each chat, in order. They are decoded together as any of them is read."""
        check("chats", chats, Rule("a list of chats, each a list of messages", _are_lists))
        replies = [self.chat(messages, **options) for messages in chats]
        return [reply.start() for reply in replies]

    def wait_any(self, replies: Iterable[Reply]) -> list[Reply]:
        """Those of this model's replies that have a piece ready or have ended, once there is at least one."""
        replies = list(replies)
        ours = Rule("a list of this model's replies", lambda _: all(map(self._owns, replies)))
        check("replies", replies, ours)
        return wait_any(replies)

    def generate(self, prompt: str | Sequence[int], *, max_context: int | None = None, **options: Any) -> Reply:
        """Continue a text, or token ids, with no template. Ids need no tokenizer, but the pieces' text does."""
        chosen, context = self._options(options), self._context_within(max_context)
        needs_text = isinstance(prompt, str) or chosen.stop or chosen.schema is not None
        tokenizer = self.tokenizer if needs_text else self._tokenizer_if_any
        if isinstance(prompt, str):
            self._refuse_if_huge(prompt)
            prompt = self.tokenizer.encode_prompt(prompt)
        stream = None if tokenizer is None else ReplyStream(tokenizer, chosen.stop)
        generation = self._generation(prompt, chosen, tokenizer, self._constraint(chosen), stream, context)
        return Reply(generation, self.scheduler)

    def prompt_tokens(self, messages: Messages, *, think: bool | None = None, tools: Tools | None = None) -> list[int]:
        """The ids that `chat` would read, before any turn is dropped."""
        check("think", think, SWITCH, optional=True)
        return self._template.encode(messages, think=think, tools=tools)

    def score(self, ids: Sequence[int]) -> Iterator[Floats]:
        """The rows of `logits`, a few at a time."""
        self.scheduler.check_open()
        tokens = read_ids(ids, self.vocabulary)
        if len(tokens) > self.context:
            raise PromptTooLongError(len(tokens), self.context)
        return scoring.score(self.scheduler, tokens, self.vocabulary)

    def logits(self, ids: Sequence[int]) -> Floats:
        """[len(ids), vocabulary], from an empty context, by the kernels that prefill uses."""
        tokens = read_ids(ids, self.vocabulary)
        rows = (row for block in self.score(tokens) for row in block)
        return np.fromiter(rows, np.dtype((np.float32, (self.vocabulary,))), len(tokens))

    def reset(self) -> None:
        """Forget the tokens held, so that the next prompt is read in full."""
        self.scheduler.forget()
        self._cuts = []

    def save_state(self, name: str) -> None:
        """Keep what the latest reply has read for `load_state`, if memory and the disk have room."""
        check("name", name, NAME)
        session = self._session
        with self.scheduler.exclusive(), self.scheduler.surviving():
            saved.wait()  # so that there is never more than one copy
            entries = self.scheduler.latest_entries()[-SAVED_ENTRIES:]
            states = [entry.state for entry in entries]
            if entries and session.cache.nbytes(states) <= min(saved.TOTAL_BYTES, ram.available_bytes() // 2):
                prompts, snapshot = [entry.prompt_tokens for entry in entries], session.cache.snapshot(states)
                saved.write(name, self._state_key(), saved.Saved(entries[-1].tokens, prompts, [*self._cuts], snapshot))

    def load_state(self, name: str) -> bool:
        """Whether a state of this name, model and settings was found whole. If not, prompts are just read again."""
        check("name", name, NAME)
        session = self._session
        with self.scheduler.exclusive(), self.scheduler.surviving():
            found, states = saved.read(name, self._state_key()), []
            if found is None or session.failure:
                return False
            if not session.with_room(lambda: states.extend(session.cache.restore(found.snapshot))):
                return False
            for state, prompt_tokens in zip(states, found.prompt_tokens, strict=True):
                session.prompts.add(Entry(found.tokens[: state.length], state, prompt_tokens))
            self.vision.restore(found.tokens)
            self.scheduler.latest = found.tokens.copy
            self._cuts = [*self._cuts, *(turns.Cut(*cut) for cut in found.cuts)][-REMEMBERED_CUTS:]
            return True
        return False

    def close(self) -> None:
        """Free the model. Replies under way end."""
        if not self.scheduler.closed:
            self.scheduler.close()
            self._opened.close()
            saved.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _loader(self, request: Request) -> Loader:
        """It must not refer to this object, or dropping a model would leave its weights to the cycle collector."""
        listeners, governor = self._listeners, self.governor
        return Loader(request, listeners.notify, listeners.progress, lambda: not governor.refusal())

    def _state_key(self) -> bytes:
        return saved.key_of(self._file.identity, self.context, self.kv, self.executable.state_format)

    def _options(self, given: Mapping[str, Any]) -> Options:
        self.scheduler.check_open()
        return read_options(given, self.defaults, self.vocabulary)

    def _context_within(self, most: int | None) -> int:
        check("max_context", most, Rule("a whole number, 1 or more", whole(1)), optional=True)
        return min(self.context, int(most or self.context))

    def _refuse_if_huge(self, *texts: str) -> None:
        """Megabytes take seconds to tokenize, and their length alone shows that they cannot fit."""
        size = sum(len(text) for text in texts)
        if size > LONGEST_CONTROL * self.context:
            least = size // max(LONGEST_CONTROL, *map(len, self.tokenizer.token_bytes))
            if least > self.context:
                raise PromptTooLongError(least, self.context, counted=False)

    @cached_property
    def _tokenizer_if_any(self) -> Tokenizer | None:
        try:
            return self.tokenizer
        except MobileLLMError:
            return None

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._file, self.tokenizer, self.vision.spell)

    @cached_property
    def _marker_tokens(self) -> MarkerTokens:
        return MarkerTokens(self.tokenizer)

    @cached_property
    def _schema_vocabulary(self) -> "Vocabulary":
        from mobile_llm.text.schema import Vocabulary

        return Vocabulary(self.tokenizer.token_bytes + [b""] * (self.vocabulary - len(self.tokenizer)))

    def _constraint(self, options: Options, prefill: str = "") -> "Constraint | None":
        if options.schema is None:
            return None
        from mobile_llm.text.schema import Constraint, Schema

        return Constraint(Schema(options.schema), self._schema_vocabulary, prefill)

    def _owns(self, reply: object) -> bool:
        return isinstance(reply, Reply) and reply.scheduler is self.scheduler

    def _generation(
        self,
        ids: Sequence[int],
        options: Options,
        tokenizer: Tokenizer | None,
        constraint: "Constraint | None",
        stream: ReplyStream | None,
        context: int,
    ) -> Generation:
        prompt = read_ids(ids, self.vocabulary)
        if len(prompt) + (options.max_tokens != 0) > context:
            raise PromptTooLongError(len(prompt), context)
        if tokenizer is None:
            eos = self._file.metadata.get("tokenizer.ggml.eos_token_id")
            ends, banned = frozenset([eos] if isinstance(eos, int) else []), frozenset[int]()
        else:
            ends, banned = tokenizer.end_tokens, tokenizer.suppressed
        sampler = Sampler(options, prompt, self.vocabulary, banned=banned, constraint=constraint, end_tokens=ends)
        spell = (lambda _: b"") if tokenizer is None else tokenizer.piece
        pictures = self.vision.in_prompt(prompt)
        return Generation(prompt, sampler, Detokenizer(stream), context, spell, self.speculate, pictures)


def _are_lists(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, list | tuple) for each in value)
