"""Runs a chat template as transformers does, within limits. The template comes with the model, and is untrusted.

Jinja's sandbox keeps a template away from Python. This adds a budget: everything that a template builds or prints is
charged by its size, and whatever can build much from little is charged before it runs.
"""

import json
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from itertools import permutations
from string import Formatter
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from mobile_llm.errors import MobileLLMError

MAX_SOURCE = 200_000  # characters; real templates have up to 20,000
SECONDS, SECONDS_PER_MESSAGE = 2.0, 0.005  # of processor time, so that a busy or sleeping phone changes nothing
SIZE, SIZE_PER_INPUT = 16_000_000, 64  # characters built in all
OUTPUT, OUTPUT_PER_INPUT = 200_000, 16
_ITEM = 8  # the size of a reference, or of anything that is not text
_NUMBER_BITS = 4096

_FILTERS = (
    "abs capitalize center count d default dictsort e escape first float format indent int items join last length list "
    "lower map max min reject rejectattr replace reverse round safe select selectattr sort string sum title trim "
    "unique upper wordcount"
)
_METHODS = re.compile(
    "capitalize|copy|count|endswith|r?find|format|get|r?index|is[a-z]+|items|join|keys|lower|[lr]?strip|r?partition"
    "|remove(prefix|suffix)|replace|r?split|splitlines|startswith|title|upper|values"
)


class Refused(MobileLLMError):
    """The template does not take these messages."""


class _Budget:
    def __init__(self, seconds: float, size: int) -> None:
        self._deadline, self._size, self._steps = time.thread_time() + seconds, size, 0

    def spend(self, size: int) -> None:
        self._size -= size
        self._steps += 1
        if self._size < 0:
            _stop("builds too much text")
        if self._steps % 32 == 0 and time.thread_time() > self._deadline:
            _stop("runs too long")


_budget: ContextVar[_Budget] = ContextVar("budget")


def _stop(reason: str) -> NoReturn:
    raise MobileLLMError(f"The model's chat template {reason}, and was stopped.\nUse another file, or --raw.")


def _size(value: Any) -> int:
    """About the length of `value` when printed. What a list holds twice counts twice."""
    if isinstance(value, str):
        return len(value) + 1
    if isinstance(value, dict):
        return _ITEM + sum(map(_size, value)) + sum(map(_size, value.values()))
    if isinstance(value, list | tuple | KeysView | ValuesView | ItemsView):
        total = _ITEM
        for item in value:
            total += _ITEM + _size(item)
            _budget.get().spend(0)
        return total
    return _ITEM + (value.bit_length() // 3 if isinstance(value, int) else 0)


def _charged(value: Any) -> Any:
    _budget.get().spend(_size(value))
    return value


def _growth(name: str, subject: Any, arguments: list[Any]) -> int:
    """A bound on the cost of a filter or a method, for those where it can be far more than the size of the input."""
    texts = [value for value in arguments if isinstance(value, str)]
    match name:
        case "join" | "sum":  # the filter and the method take the items and the separator in opposite orders
            items = subject if isinstance(subject, list) else next(iter(arguments), [])
            between = arguments if items is subject else subject
            return len(items) * _size(between) + _size(items) * (len(items) if name == "sum" else 1)
        case "replace":
            return sum(str(subject).count(str(old)) * _size(new) for old, new in permutations(arguments[:3], 2))
        case "indent":
            return (len(str(subject).splitlines()) + 1) * max(map(_width, [4, *arguments]))
        case "center" | "round":
            return sum(abs(value) ** 2 for value in arguments if isinstance(value, int))
        case "format" | "printf":
            if name == "format":
                fields = [spec or "" for _, _, spec, _ in Formatter().parse(subject)]
            else:
                fields = re.findall(r"[%)]([-+ #.*\d]*)", str(subject))
            if any(re.search(r"[*{]|\d{4}", field) for field in fields):
                _stop("pads text without limit")
            return len(fields) * (1000 + _size(arguments))
        case "split" | "rsplit" | "splitlines" | "title" | "wordcount":  # an object for each word
            return _size(subject) * (_ITEM + sum(map(len, texts)) // 256)
    return len(subject) * sum(map(len, texts)) // 256 if isinstance(subject, str) else 0  # searches and strips


def _width(indent: Any) -> int:
    return max(indent, 0) if isinstance(indent, int) else _size(indent)


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # such filters take Jinja's state before their subject
    kind = "printf" if name == "format" else name

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        subject = args[first]
        if name in ("join", "list", "sort", "sum"):
            subject = list(_counted(None, subject))
            args = (*args[:first], subject, *args[first + 1 :])
        _budget.get().spend(_growth(kind, subject, [*args[first + 1 :], *kwargs.values()]))
        result = function(*args, **kwargs)
        return (_charged(item) for item in result) if isinstance(result, Iterator) else _charged(result)

    return limited


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if _width(indent) + _size(separators) > 64:
        _stop("pads text without limit")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return "".join(map(_charged, encoder.iterencode(value)))


def _raise_exception(message: Any) -> NoReturn:
    raise Refused(f"The model's chat template refuses these messages: {_one_line(message)}\nChange the messages.")


def _strftime_now(pattern: str) -> str:
    if len(pattern) > 100 or re.search(r"%\D?\d{3}", pattern):
        _stop("pads text without limit")
    return datetime.now().strftime(pattern)


def _one_line(message: Any) -> str:
    return " ".join(str(message)[:300].split())


# These take the context only so that Jinja does not work them out once, while it compiles.
@pass_context
def _built(context: Context, value: Any) -> Any:
    return _charged(value)


@pass_context
def _counted(context: Context | None, items: Iterable[Any]) -> Iterator[Any]:
    spend = _budget.get().spend
    for item in items:
        spend(_ITEM)
        yield item


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can change after it was charged


class _Metered(NodeTransformer):
    """Rewrites a template so that each turn of a loop, and each value built without a call, is charged."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "counted")
            _break_when_done(node)
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _filtered(node.dyn_args, "counted")
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_filtered(child, "built") for child in node.nodes]
        elif (
            isinstance(node, nodes.List | nodes.Dict)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return _filtered(node, "built")
        return node


def _break_when_done(loop: nodes.For) -> None:
    """Leaves a loop whose whole body a flag has switched off. Gemma 4's searches are quadratic otherwise."""
    match loop:
        case nodes.For(body=[nodes.If() as branch], else_=[], recursive=False, test=None, target=nodes.Name(name=item)):
            match branch:
                case nodes.If(test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=flags))), elif_=[], else_=[]):
                    idle = branch.else_
                case nodes.If(test=nodes.Getattr(node=nodes.Name(name=flags)), body=[]):
                    idle = branch.body
                case _:
                    return
            if flags not in (item, "loop"):
                idle.append(nodes.Break(lineno=branch.lineno))


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        extensions = ["jinja2.ext.loopcontrols", _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        self.filters = {name: _limited(name, self.filters[name]) for name in _FILTERS.split()}
        self.filters |= {"tojson": _to_json, "built": _built, "counted": _counted}
        del self.globals["lipsum"]
        self.globals |= {"namespace": _Namespace, "raise_exception": _raise_exception, "strftime_now": _strftime_now}

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        spend = _budget.get().spend
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _NUMBER_BITS:
                _stop("builds too large a number")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            spend(max(left, 0) * _size(right) if isinstance(left, int) else _size(left) * max(right, 0))
        elif operator == "%" and isinstance(left, str):
            spend(_growth("printf", left, [right]))
        else:
            spend(_size(left) + _size(right))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        owner = getattr(method, "__self__", None)
        given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]  # Jinja's own
        if isinstance(owner, str | int | float | list | tuple | dict | type):
            if not _METHODS.fullmatch(method.__name__):
                raise TemplateError(f"the method {method.__name__!r} is not allowed")
            if method.__name__ == "join":
                args = tuple(list(_counted(None, items)) for items in args)
            _budget.get().spend(_growth(method.__name__, owner, [*args, *given]))
        else:
            _charged([args, given])  # a macro may keep them, as varargs and kwargs
        return _charged(super().call(context, function, *args, **kwargs))


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            _stop(f"is longer than {MAX_SOURCE} characters")
        _budget.set(_Budget(SECONDS, SIZE))
        environment = _Environment()
        try:
            tree = _Metered().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (TemplateError, SyntaxError, RecursionError, MemoryError, ValueError) as error:
            raise MobileLLMError(
                f"The model's chat template is broken: {_one_line(error)}\nUse another file, or --raw."
            ) from error

    def render(self, **variables: Any) -> str:
        seconds = SECONDS + SECONDS_PER_MESSAGE * len(variables["messages"])
        given = len(json.dumps(variables, ensure_ascii=False))
        _budget.set(_Budget(seconds, SIZE + SIZE_PER_INPUT * given))
        try:
            text = self._template.render(variables)
        except MobileLLMError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise Refused(
                f"The model's chat template fails on these messages: {_one_line(error)}\nChange them, or use --raw."
            ) from error
        if len(text) > OUTPUT + OUTPUT_PER_INPUT * given:
            _stop("builds too much text")
        return text
