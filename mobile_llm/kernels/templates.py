"""From a kernel's template to flat OpenCL C. docs/contributing/gpu-kernels.md says how to write one.

Jinja unrolls and chooses. Then constants and primitives, the one-line `#define`s of a family, are replaced by what
they stand for, so a driver sees no macro and no function but the kernel.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jinja2
from jinja2.bccache import Bucket
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from mobile_llm import disk_cache
from mobile_llm.kernels import abi
from mobile_llm.kernels.source import CL
from mobile_llm.kernels.unpack import Variable

ORIGIN = "\0"  # between a rendered line and the file and line that it came from
NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
DEFINE = re.compile(r"#define (\w+)(?:\((.*?)\))? ?(.*)")
PUNCTUATION = re.compile(r"[(),]")


class Line(NamedTuple):
    code: str
    origin: str  # "kernels_mali/matvec.cl:41"


class Primitive(NamedTuple):
    parameters: tuple[str, ...] | None  # None if it takes no brackets
    body: str


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """What a family's kernels are written in."""

    primitives: Mapping[str, Primitive]
    preamble: tuple[Line, ...]  # the pragmas and types among them


def vocabulary(files: tuple[str, ...], constants: Mapping[str, Any]) -> Vocabulary:
    """A later file's primitives replace an earlier one's."""
    primitives, preamble = {}, []
    for file in files:
        for line in _render(file, constants)[0]:
            if found := DEFINE.fullmatch(line.code):
                parameters = None if found[2] is None else tuple(NAME.findall(found[2]))
                primitives[found[1]] = Primitive(parameters, found[3])
            else:
                preamble.append(line)
    return Vocabulary(primitives, tuple(preamble))


def flatten(file: str, words: Vocabulary, constants: Mapping[str, Any]) -> list[Line]:
    """Constants with names in capitals, also those that the template sets, may stand bare in its C."""
    lines, own = _render(file, constants)
    bare = {name: value for name, value in {**abi.MACROS, **constants, **own}.items() if name.isupper()}
    table = {name: Primitive(None, _literal(value)) for name, value in bare.items() if isinstance(value, int | str)}
    table = {**words.primitives, **table}
    flat, depth = [], 0
    for code, origin in (*words.preamble, *lines):
        try:
            code = _expand(code, table).strip()
        except ValueError as error:
            raise jinja2.TemplateError(f"{origin}: a primitive has the wrong arguments in `{code}`") from error
        if code.strip(";"):
            flat.append(Line("    " * (depth - code.startswith("}")) + code, origin))
            depth += code.count("{") - code.count("}")
    return flat


@cache
def exists(file: str) -> bool:
    return any((folder / file).exists() for folder in FOLDERS)


def _literal(value: int | str) -> str:
    return value if isinstance(value, str) else str(int(value)) if value >= 0 else f"({value})"


def _render(file: str, constants: Mapping[str, Any]) -> tuple[list[Line], dict[str, Any]]:
    """Its lines without comments, each with its brackets closed, and what it has set at its top level."""
    module = _environment().get_template(file).make_module({**abi.MACROS, **constants})
    lines: list[Line] = []
    unclosed = 0
    for text in str(module).split("\n"):
        code, _, origin = text.partition(ORIGIN)
        if code := code.partition("//")[0].strip():
            lines.append(Line(f"{lines.pop().code} {code}" if unclosed else code, origin))
            unclosed += code.count("(") - code.count(")")
    return lines, vars(module)


def _expand(code: str, table: Mapping[str, Primitive]) -> str:
    parts, done = [], 0
    while found := NAME.search(code, done):
        primitive, end = table.get(found[0]), found.end()
        if primitive is None or (primitive.parameters is not None and code[end : end + 1] != "("):
            parts.append(code[done:end])
        elif primitive.parameters is None:
            parts += [code[done : found.start()], _expand(primitive.body, table)]
        else:
            arguments, end = _arguments(code, end)
            arguments = [_expand(argument, table) if argument.isupper() else argument for argument in arguments]
            parts += [code[done : found.start()], _expand(_applied(primitive, arguments), table)]
        done = end
    return "".join([*parts, code[done:]])


def _applied(primitive: Primitive, arguments: list[str]) -> str:
    given = dict(zip(primitive.parameters or (), arguments, strict=True))
    return NAME.sub(lambda name: given.get(name[0], name[0]), primitive.body)


def _arguments(code: str, bracket: int) -> tuple[list[str], int]:
    """Those of the call whose bracket opens here, and where it ends."""
    arguments, depth, start = [], 0, bracket + 1
    for mark in PUNCTUATION.finditer(code, bracket):
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if depth == 0 or (depth == 1 and mark[0] == ","):
            arguments.append(code[start : mark.start()].strip())
            start = mark.end()
        if depth == 0:
            return [argument for argument in arguments if argument], start
    raise ValueError("a bracket is not closed")


class Origins(Extension):
    """Ends each line of a template's C with its file and number."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data":
                *lines, rest = token.value.split("\n")
                marked = (f"{line}{ORIGIN}{stream.name}:{number}\n" for number, line in enumerate(lines, token.lineno))
                token = token._replace(value="".join([*marked, rest]))
            yield token


class CompiledTemplates(jinja2.BytecodeCache):
    """Compiling the templates takes longer than all the rest of lowering a model."""

    def load_bytecode(self, bucket: Bucket) -> None:
        if code := disk_cache.programs().read(self._key(bucket)):
            bucket.bytecode_from_string(bytes(code))

    def dump_bytecode(self, bucket: Bucket) -> None:
        disk_cache.programs().write(self._key(bucket), [bucket.bytecode_to_string()])

    def _key(self, bucket: Bucket) -> str:
        return disk_cache.key_of("template", jinja2.__version__, bucket.key, bucket.checksum)


FOLDERS = (CL, CL.parents[2])  # the second has the vendors' packages


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(FOLDERS),
        extensions=[Origins],
        bytecode_cache=CompiledTemplates(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals["Variable"] = Variable
    return environment
