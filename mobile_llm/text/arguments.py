"""Reads the values in a tool call, and gives each the type that the tool's schema declares.

Models quote numbers, leave strings bare, and mix JSON with Python. A value that already fits its schema is never
changed, and one that cannot be made to fit is passed on as it was written.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import unquote

GEMMA_QUOTE = '<|"|>'
_MAX_ALTERNATIVES = 256  # read from the schema of one value, since references may circle
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_SPACE = re.compile(r"\s*")
_QUOTED = re.compile(r"""(\"\"\"|'''|"|')(?:(?!\1)[^\\]|\\.)*+(\1)?""", re.DOTALL)
_WORD = re.compile(r"""[^,()\[\]{}"'<]+""")
_KEY = re.compile(r"""[^:=,()\[\]{}"']+""")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_LOOSE_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)")  # as in 007, +5 and .5


class Unfinished(Exception):
    """The text ends inside a string, so what looked like the call's closing marker belongs to an argument."""


class Unquoted(str):
    """A value as the model spelt it, with no quotes to say whether it is a string."""


class Reader:
    """Reads literals in the syntax of JSON, Python or Gemma 4. Nothing is ever run. Bad syntax is a ValueError."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def at_end(self) -> bool:
        self.match(_SPACE)
        return self._at == len(self._text)

    def comes(self, *expected: str) -> bool:
        """Whether one of these is next, after any white space."""
        return not self.at_end() and self._text.startswith(expected, self._at)

    def take(self, expected: str) -> bool:
        found = self.comes(expected)
        self._at += len(expected) * found
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self._text, self._at)):
            raise ValueError(f"expected {pattern.pattern}")
        self._at = found.end()
        return found

    def until(self, end: re.Pattern[str]) -> str:
        """The text up to `end`, which is passed over."""
        if not (found := end.search(self._text, self._at)):
            raise Unfinished
        text, self._at = self._text[self._at : found.start()], found.end()
        return text

    def value(self) -> Any:
        if self.take("{"):
            return self.members("}")
        for opening in "[(":
            if self.take(opening):
                return [self.value() for _ in self.entries(_CLOSING[opening])]
        if (text := self._string()) is not None:
            return text
        word = self.match(_WORD)[0].strip()
        if word.lstrip("-") in ("NaN", "Infinity"):
            raise ValueError("JSON has no such number")
        return _CONSTANTS.get(word, Unquoted(word))

    def members(self, closing: str) -> dict[str, Any]:
        """`key: value` or `key=value`, up to the closing bracket. A key needs no quotes."""
        members = {}
        for _ in self.entries(closing):
            key = self._string()
            key = self.match(_KEY)[0].strip() if key is None else key
            if not (self.take(":") or self.take("=")):
                raise ValueError("a key has no value")
            members[key] = self.value()
        return members

    def entries(self, closing: str) -> Iterator[None]:
        """Stops before each entry of a list with commas, for the caller to read it."""
        while not self.take(closing):
            yield
            if self.take(closing):
                return
            if not self.take(","):
                raise ValueError("expected a comma")

    def _string(self) -> str | None:
        if self.take(GEMMA_QUOTE):  # such a string has no escapes
            return self.until(re.compile(re.escape(GEMMA_QUOTE)))
        if not self.comes('"', "'"):
            return None
        quoted = self.match(_QUOTED)
        if not quoted[2]:
            raise Unfinished
        with suppress(ValueError):
            return json.loads(quoted[0], strict=False)  # models write real newlines inside strings
        try:
            with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
                return ast.literal_eval(quoted[0].replace("\n", "\\n").replace("\r", "\\r"))
        except SyntaxError:  # as in "C:\Users", where the backslash begins no escape
            return quoted[0][len(quoted[1]) : -len(quoted[1])]


def typed(value: Any, schema: Any, root: Any) -> Any:
    """`value` in plain JSON types, as near to `schema` as its spelling allows. References point into `root`."""
    alternatives = _alternatives(schema, root)
    if isinstance(value, Unquoted) and not any(each.keys() & {"type", "enum", "const"} for each in alternatives):
        value = value if _is_json(value) else str(value)  # with no schema to go by, "[draft]" is no list
    first = next(_readings(value))
    fitting = ((reading, [each for each in alternatives if _fits(reading, each)]) for reading in _readings(value))
    reading, schemas = next((pair for pair in fitting if pair[1]), (first, alternatives))
    if isinstance(reading, dict):
        schemas = [each for each in schemas if _has_tags(reading, each)] or schemas
        return {key: typed(item, _part(schemas, key), root) for key, item in reading.items()}
    if isinstance(reading, list):
        return [typed(item, _part(schemas, index), root) for index, item in enumerate(reading)]
    return reading


def _readings(value: Any) -> Iterator[Any]:
    """What the model may have meant, the most literal first."""
    if isinstance(value, str):
        text = str(value)
        if not isinstance(value, Unquoted):
            yield text
        literal = _literal(text)
        yield from literal
        yield text
        word = text.strip().lower()
        if _LOOSE_NUMBER.fullmatch(word):
            yield float(word) if "." in word else int(word)
        if word in ("true", "false", "1", "0"):
            yield word in ("true", "1")
        yield from [int(each) for each in literal if isinstance(each, float) and each.is_integer()]
        yield text.strip().strip("\"'")
    else:
        yield value
        if value is not None:
            yield json.dumps(typed(value, {}, {}), ensure_ascii=False)
    if value not in (None, "") and not isinstance(value, list):
        yield [value]


def _literal(text: str) -> list[Any]:
    """The constant, number, list or object that the whole text spells, if there is one."""
    text = text.strip()
    if text in _CONSTANTS:
        return [_CONSTANTS[text]]
    if _JSON_NUMBER.fullmatch(text):
        with suppress(ValueError):  # too many digits
            return [json.loads(text)]
    if text.startswith(("[", "{")):
        with suppress(ValueError, Unfinished):
            value = (reader := Reader(text)).value()
            return [value] if reader.at_end() else []
    return []


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        json.loads(text, strict=False)
        return True
    return text.strip() in _CONSTANTS


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema without `$ref`, `allOf`, `anyOf` and `oneOf` at its top, as a list of which a value may fit any."""
    found: list[dict[str, Any]] = []
    pending: list[tuple[dict[str, Any], list[Any]]] = [({}, [schema])]  # the keywords so far, and the schemas to add
    for merged, rest in islice(pending, 8 * _MAX_ALTERNATIVES):
        if not rest:
            found.append(merged)
            continue
        each, rest = rest[0] if isinstance(rest[0], dict) else {}, rest[1:] + _list(rest[0], "allOf")
        if isinstance(each.get("$ref"), str):
            rest.append(_target(each["$ref"], root))
        properties = {"properties": _dict(each, "properties") | _dict(merged, "properties")}
        branches = _list(each, "anyOf") + _list(each, "oneOf")
        for branch in branches[:_MAX_ALTERNATIVES] or [None]:
            pending.append((each | merged | properties, rest if branch is None else [*rest, branch]))
    return found


def _target(reference: str, root: Any) -> Any:
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        children = {str(index): child for index, child in enumerate(root)} if isinstance(root, list) else root
        root = children.get(step) if isinstance(children, dict) else None
    return root


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    """By type and by listed values alone."""
    name = _TYPE_NAMES.get(type(value), "null")
    if listed := [schema["const"]] if "const" in schema else _list(schema, "enum"):
        return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in listed)
    names = [schema["type"]] if isinstance(schema.get("type"), str) else _list(schema, "type")
    if value is None and schema.get("nullable"):  # OpenAPI's spelling
        return True
    return not names or name in names or (name == "integer" and "number" in names)


def _has_tags(value: dict[str, Any], schema: dict[str, Any]) -> bool:
    """Whether the properties that tell the members of a union apart are this member's."""
    tags = {key: each for key, each in _dict(schema, "properties").items() if key in value and isinstance(each, dict)}
    listing = (key for key, each in tags.items() if "const" in each or "enum" in each)
    return all(any(_fits(reading, tags[key]) for reading in _readings(value[key])) for key in listing)


def _part(schemas: list[dict[str, Any]], key: str | int) -> dict[str, Any]:
    """The schema of a property or an item, in any of `schemas`."""
    if isinstance(key, str):
        others = (None if "patternProperties" in each else each.get("additionalProperties") for each in schemas)
        parts = [_dict(each, "properties").get(key, other) for each, other in zip(schemas, others, strict=True)]
    else:
        leading = ((_list(each, "prefixItems") or _list(each, "items"), each.get("items")) for each in schemas)
        parts = [first[key] if key < len(first) else later for first, later in leading]
    return {"anyOf": [part for part in parts if isinstance(part, dict)]}


def _list(schema: Any, keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema, dict) and isinstance(schema.get(keyword), list) else []


def _dict(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return schema[keyword] if isinstance(schema.get(keyword), dict) else {}
