"""The keywords of JSON Schema, from draft 4 to 2020-12, and the parts of a schema that they lead to."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema.numbers import BOUNDS

MAX_ALTERNATIVES = 256  # in one anyOf: each is followed byte by byte, unlike the values of an enum

TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})
KEYWORDS_OF_TYPE = {
    "object": {
        "properties",
        "required",
        "additionalProperties",
        "minProperties",
        "maxProperties",
        "propertyNames",
        "patternProperties",
    },
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*BOUNDS, "multipleOf"},
    "integer": {*BOUNDS, "multipleOf"},
}
UNSUPPORTED = {"contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


def is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def is_type(value: Any) -> bool:
    return all(isinstance(name, str) and name in TYPES for name in (value if isinstance(value, list) else [value]))


def of(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


def is_dependencies(value: Any) -> bool:
    return isinstance(value, dict) and all(is_names(each) or isinstance(each, dict | bool) for each in value.values())


DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
# Those that restrict a value, each with what it must be and a test of that. Any other is an annotation.
KEYWORDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"among {', '.join(sorted(TYPES))}", is_type),
    "const": ("a value", lambda value: True),
    "required": ("a list of names", is_names),
    "items": ("a schema", of(dict, bool, list)),
    "uniqueItems": ("true or false", of(bool)),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    "$ref": ("a pointer that begins with #", lambda value: isinstance(value, str) and value[:2] in ("#", "#/")),
    **dict.fromkeys(["properties", "patternProperties"], ("an object", of(dict))),
    **dict.fromkeys(DEPENDENCIES, ("an object of schemas or lists of names", is_dependencies)),
    **dict.fromkeys(
        ["allOf", "anyOf", "oneOf"],
        (
            f"a list of at most {MAX_ALTERNATIVES} schemas",
            lambda value: isinstance(value, list) and len(value) <= MAX_ALTERNATIVES,
        ),
    ),
    **dict.fromkeys(["additionalProperties", "propertyNames", "not", "if"], ("a schema", of(dict, bool))),
    **dict.fromkeys(["enum", "prefixItems"], ("a list", of(list))),
    **dict.fromkeys(["pattern", "format"], ("a string", of(str))),
    **dict.fromkeys(COUNTS, ("a whole number, 0 or more", is_count)),
    **dict.fromkeys(["minimum", "maximum"], ("a number", is_number)),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], ("a number", of(int, float))),  # draft 4: a boolean
}


@dataclass(frozen=True, eq=False)
class Subschema:
    """A schema that a value must fit or, if `negated`, must not."""

    schema: Any
    path: str
    base: Any  # what "#" means here: the nearest schema with an $id, or the root
    negated: bool = False
    derived: bool = False  # we wrote it, to state a consequence of the user's schema. It may hold Subschemas.

    @property
    def key(self) -> tuple[int, bool]:
        return id(self.schema), self.negated

    def __invert__(self) -> "Subschema":
        return replace(self, negated=not self.negated)

    def child(self, *steps: str | int) -> "Subschema":
        schema = self.schema
        for step in steps:
            schema = schema[step]
        if isinstance(schema, Subschema):
            return schema
        name = schema.get("$id") if isinstance(schema, dict) else None
        base = schema if isinstance(name, str) and not name.startswith("#") else self.base
        return Subschema(schema, "/".join([self.path, *map(str, steps)]), base, derived=self.derived)

    def children(self, keyword: str) -> list["Subschema"]:
        return [self.child(keyword, index) for index in range(len(self.schema.get(keyword, ())))]

    def derive(self, schema: dict[str, Any]) -> "Subschema":
        return Subschema(schema, self.path, self.base, derived=True)

    def target(self) -> "Subschema":
        """What its $ref points to."""
        reference = self.schema["$ref"]
        found = Subschema(self.base, "#", self.base)
        try:
            for step in unquote(reference).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                found = found.child(int(step) if isinstance(found.schema, list) else step)
        except (LookupError, TypeError, ValueError):
            raise self.refusal(f"'$ref' points to {reference[:80]!r}, which is not there", "Correct it") from None
        return found

    def keywords(self) -> set[str]:
        """Those of its keywords that restrict a value, checked."""
        if isinstance(self.schema, bool):
            return set()
        if not isinstance(self.schema, dict):
            raise self.refusal(f"{json.dumps(self.schema)[:40]} is not a schema", 'Write one like {"type": "string"}')
        for keyword in sorted(UNSUPPORTED & self.schema.keys()):
            advice = "Remove it, and check that part of the reply yourself"
            raise self.refusal(f"the keyword {keyword!r} is not supported", advice)
        keywords = self.schema.keys() & KEYWORDS.keys()
        for keyword in () if self.derived else sorted(keywords):
            wanted, test = KEYWORDS[keyword]
            if not test(self.schema[keyword]):
                raise self.refusal(f"{keyword!r} must be {wanted}", "Correct it")
        return keywords

    def refusal(self, problem: str, advice: str) -> MobileLLMError:
        return MobileLLMError(f"In the schema at {self.path[-120:]!r}, {problem}. {advice}.")


def named_types(schema: dict[str, Any]) -> frozenset[str]:
    """Those that `type` allows. Here "number" stands for the numbers that are not integers."""
    named = schema.get("type", TYPES)
    types = frozenset([named] if isinstance(named, str) else named)
    return types | {"integer"} if "number" in types else types


def type_of(value: Any) -> str:
    if is_number(value):
        return "integer" if value == int(value) else "number"
    return {dict: "object", list: "array", bool: "boolean", str: "string"}.get(type(value), "null")


def listed_values(schema: dict[str, Any]) -> list[Any] | None:
    """Those that `enum` and `const` allow, or None if there is neither."""
    if "const" not in schema:
        return schema.get("enum")
    return [schema["const"]] * (identity(schema["const"]) in map(identity, schema.get("enum", [schema["const"]])))


def identity(value: Any) -> Any:
    """Hashable, and equal for values that JSON Schema holds equal: 1 and 1.0 are, and 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def leading_items(part: Subschema) -> tuple[list[Subschema], Subschema | None]:
    """The schemas of an array's first items, and of the rest. Before 2020-12, `items` could be the list."""
    first, rest = (
        ("items", "additionalItems") if isinstance(part.schema.get("items"), list) else ("prefixItems", "items")
    )
    return part.children(first), part.child(rest) if rest in part.schema else None
