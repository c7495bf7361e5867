"""A JSON schema, checked and turned into a graph of rules.

The rules describe a subset of what validates: properties come in the schema's order, and an object that lists its
properties gets no others unless `additionalProperties` asks for them.
"""

import functools
import json
import math
import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema.numbers import BOUNDS, Range

MAX_BYTES = 128 * 1024
MAX_DEPTH = 64  # levels of JSON, in the schema and in the reply
MAX_ALTERNATIVES = 256  # in one anyOf: each is followed byte by byte, unlike the values of an enum
MAX_COMPARED = 20_000  # alternatives and their properties, over all oneOfs: references may share them, or circle

Names = frozenset[str]
TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})
KEYWORDS_OF_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
    "number": set(BOUNDS),
    "integer": set(BOUNDS),
}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
ANNOTATIONS |= {"$schema", "$id", "$defs", "definitions", "discriminator"}


def is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value == int(value)


def is_type(value: Any) -> bool:
    return all(isinstance(name, str) and name in TYPES for name in (value if isinstance(value, list) else [value]))


SUBSCHEMA = ("a schema", lambda value: isinstance(value, dict | bool))
LIST = ("a list", lambda value: isinstance(value, list))
ALTERNATIVES = (
    f"a list of at most {MAX_ALTERNATIVES} schemas",
    lambda value: isinstance(value, list) and len(value) <= MAX_ALTERNATIVES,
)
KEYWORDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"among {', '.join(sorted(TYPES))}", is_type),
    "properties": ("an object", lambda value: isinstance(value, dict)),
    "required": ("a list of names", lambda value: isinstance(value, list) and all(type(v) is str for v in value)),
    "allOf": ("a list of just one schema", lambda value: isinstance(value, list) and len(value) == 1),
    **dict.fromkeys(["anyOf", "oneOf"], ALTERNATIVES),
    "$ref": ("a pointer that begins with #", lambda value: isinstance(value, str) and value[:2] in ("#", "#/")),
    "const": ("a value", lambda value: True),
    **dict.fromkeys(["items", "additionalProperties"], SUBSCHEMA),
    **dict.fromkeys(["enum", "prefixItems"], LIST),
    **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength"], ("a whole number, 0 or more", is_count)),
    **dict.fromkeys(BOUNDS, ("a number", lambda value: type(value) in (int, float))),
}


class Rule:
    height: float = math.inf  # the least nesting of any value that fits; infinite if none does

    def fits(self, depth: int) -> bool:
        return depth + self.height <= MAX_DEPTH


@dataclass(eq=False)
class Choice(Rule):
    options: list[Rule] = field(default_factory=list)


@dataclass(eq=False)
class Literals(Rule):
    texts: list[bytes]  # sorted


@dataclass(eq=False)
class Number(Rule):
    range: Range


@dataclass(eq=False)
class String(Rule):
    shortest: float
    longest: float


@dataclass(eq=False)
class Array(Rule):
    items: list[Choice]  # by position; the last serves all later ones
    fewest: int
    most: float


@dataclass(eq=False)
class Object(Rule):
    keys: list[bytes]  # sorted, each with its quotes
    positions: dict[bytes, int]
    values: list[Choice]  # by position
    required: list[int]  # positions, rising
    other_values: Choice


class Schema:
    """Raises a MobileLLMError that names the keyword and its place, if the schema cannot be enforced."""

    def __init__(self, schema: Any) -> None:
        try:
            text = json.dumps(schema, allow_nan=False, separators=(",", ":"))
        except RecursionError:
            raise too_deep() from None
        except (TypeError, ValueError) as error:
            raise MobileLLMError(f"The schema is not JSON: {error}. Give it as plain dicts and lists.") from None
        if len(text) > MAX_BYTES:
            raise MobileLLMError(f"The schema has {len(text)} bytes, and the limit is {MAX_BYTES}. Shorten it.")
        level = [schema]
        for _ in range(MAX_DEPTH + 1):
            containers = (value for value in level if isinstance(value, dict | list | tuple))
            level = [inner for value in containers for inner in (value.values() if isinstance(value, dict) else value)]
        if level:
            raise too_deep()
        self.root = compiled(text)


def too_deep() -> MobileLLMError:
    return MobileLLMError(f"The schema is nested more than {MAX_DEPTH} levels deep. Flatten it with $defs and $ref.")


@functools.lru_cache(8)  # the same rules for the same schema, so its masks are found again
def compiled(text: str) -> Choice:
    root = Compiler().run(json.loads(text))
    if not root.fits(0):
        raise MobileLLMError(
            "No reply can satisfy the schema. Look for bounds that cross, an empty enum, or a required endless $ref."
        )
    return root


@dataclass(frozen=True)
class Place:
    schema: Any
    path: str
    base: Any  # what "#" means here: the nearest schema with an $id, or the root

    def child(self, *steps: str | int) -> "Place":
        schema = functools.reduce(operator.getitem, steps, self.schema)
        base = schema if isinstance(schema, dict) and isinstance(schema.get("$id"), str) else self.base
        return Place(schema, "/".join([self.path, *map(str, steps)]), base)

    def refusal(self, problem: str, advice: str) -> MobileLLMError:
        return MobileLLMError(f"In the schema at {self.path[-120:]!r}, {problem}. {advice}.")


class Compiler:
    def __init__(self) -> None:
        self.choices: dict[tuple[int, Names, Names], Choice] = {}
        self.pending: list[tuple[Choice, Place, Names, Names]] = []  # a queue: references may chain without limit
        self.users: dict[Rule, list[Rule]] = {}
        self.waiting: dict[Rule, int] = {}  # how many more of its parts must have a value before a rule has one
        self.compared = 0

    def run(self, schema: Any) -> Choice:
        root = self.choice(Place(schema, "#", schema))
        while self.pending:
            choice, place, types, tags = self.pending.pop()
            choice.options = self.options(place, types, tags)
            self.needs(choice, choice.options, 1)
        self.measure_heights()
        return root

    def choice(self, place: Place, types: Names = TYPES, tags: Names = frozenset()) -> Choice:
        """The schemas that lead here may narrow its types, and require the tags of their discriminated unions."""
        key = id(place.schema), types, tags
        if key not in self.choices:
            self.choices[key] = Choice()
            self.pending.append((self.choices[key], place, types, tags))
        return self.choices[key]

    def part(self, place: Place, keyword: str, default: bool) -> Choice:
        return self.choice(place.child(keyword) if keyword in place.schema else Place(default, place.path, None))

    def needs(self, rule: Rule, parts: Sequence[Rule] = (), count: int | None = None) -> Rule:
        self.waiting[rule] = len(parts) if count is None else count
        for part in parts:
            self.users.setdefault(part, []).append(rule)
        return rule

    def measure_heights(self) -> None:
        """Breadth first from the leaves, so each rule is reached by its lowest value."""
        leaves = [(rule, int(isinstance(rule, Array | Object))) for rule, count in self.waiting.items() if not count]
        ready = deque(sorted(leaves, key=lambda leaf: leaf[1]))
        while ready:
            rule, height = ready.popleft()
            rule.height = height
            for user in self.users.get(rule, ()):
                self.waiting[user] -= 1
                if not self.waiting[user] and isinstance(user, Choice):
                    ready.appendleft((user, height))
                elif not self.waiting[user]:
                    ready.append((user, height + 1))

    def options(self, place: Place, types: Names, tags: Names) -> list[Rule]:
        if place.schema is False:
            return []
        if place.schema is True:
            place = Place({}, place.path, None)
        schema, keywords = place.schema, checked_keywords(place)
        if "type" in schema:
            named = set(schema["type"]) if isinstance(schema["type"], list) else {schema["type"]}
            types &= named | ({"integer"} if "number" in named else set())
        if (branches := alternatives(place, keywords)) is not None:
            if "oneOf" in keywords and len(branches) > 1:
                types, tags = types & {"object"}, tags | {self.discriminator(place, branches)}
            return [self.choice(branch, types, tags) for branch in branches]
        for keyword in sorted(keywords & {"enum", "const"}):
            only_beside(keyword, {"enum", "const", "minLength", "maxLength", *BOUNDS}, keywords, place)
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            return self.literals([value for value in values if admits(schema, types, value)])
        if "type" not in schema:  # whoever gives `properties` and no type wants an object
            types = types & {name for name, own in KEYWORDS_OF_TYPE.items() if own & keywords} or types
        rules = self.literals([True, False] * ("boolean" in types) + [None] * ("null" in types))
        if "integer" in types:
            numbers = Range(schema, integer="number" not in types)
            rules += [self.needs(Number(numbers))] if numbers.low <= numbers.high else []
        if "string" in types:
            string = String(schema.get("minLength", 0), schema.get("maxLength", math.inf))
            rules += [self.needs(string)] if string.shortest <= string.longest else []
        if "array" in types and schema.get("minItems", 0) <= schema.get("maxItems", math.inf):
            rules.append(self.array(place))
        if "object" in types:
            rules.append(self.object(place, tags))
        return rules

    def discriminator(self, union: Place, branches: list[Place]) -> str:
        """A property whose value tells the branches apart. No object that has it fits two, so oneOf acts as anyOf."""
        pending, members = list(enumerate(branches)), list[tuple[int, dict[str, Any]]]()
        for branch, place in pending:
            if isinstance(place.schema, bool):
                place = Place({}, place.path, None)
            inner = alternatives(place, checked_keywords(place))
            pending += [(branch, each) for each in inner or ()]
            members += [(branch, place.schema.get("properties", {}))] if inner is None else []
            self.compared += len(members[-1][1] if inner is None else inner)
            if self.compared > MAX_COMPARED:
                raise union.refusal(f"'oneOf' takes more than {MAX_COMPARED} comparisons", "Use anyOf")
        for name in members[0][1] if members else ():
            if tells_apart(name, members):
                return name
        advice = "Use anyOf, or give each alternative a property with a const of its own"
        raise union.refusal("'oneOf' is supported only for objects that one property tells apart", advice)

    def literals(self, values: list[Any]) -> list[Rule]:
        return [self.needs(Literals(sorted(set(map(spelling, values)))))] if values else []

    def array(self, place: Place) -> Rule:
        schema = place.schema
        items = [self.choice(place.child("prefixItems", index)) for index in range(len(schema.get("prefixItems", ())))]
        items.append(self.part(place, "items", True))
        rule = Array(items, int(schema.get("minItems", 0)), schema.get("maxItems", math.inf))
        return self.needs(rule, items[: rule.fewest])

    def object(self, place: Place, tags: Names) -> Rule:
        listed, required = place.schema.get("properties", {}), [*place.schema.get("required", []), *tags]
        values = {spelling(name): self.choice(place.child("properties", name)) for name in listed}
        for name in required:
            values.setdefault(spelling(name), self.part(place, "additionalProperties", True))
        positions = {key: position for position, key in enumerate(values)}
        others = self.part(place, "additionalProperties", "properties" not in place.schema)
        needed = sorted({positions[spelling(name)] for name in required})
        rule = Object(sorted(values), positions, list(values.values()), needed, others)
        return self.needs(rule, [rule.values[position] for position in needed])


def checked_keywords(place: Place) -> set[str]:
    if not isinstance(place.schema, dict):
        raise place.refusal(f"{json.dumps(place.schema)[:40]} is not a schema", 'Write one like {"type": "string"}')
    keywords = [keyword for keyword in place.schema if keyword not in ANNOTATIONS]
    for keyword in keywords:
        if keyword not in KEYWORDS:
            advice = "Remove it, and check that part of the reply yourself"
            raise place.refusal(f"the keyword {keyword[:60]!r} is not supported", advice)
        wanted, test = KEYWORDS[keyword]
        if not test(place.schema[keyword]):
            raise place.refusal(f"{keyword!r} must be {wanted}", "Correct it")
    return set(keywords)


def only_beside(keyword: str, companions: set[str], keywords: set[str], place: Place) -> None:
    if others := keywords - companions - {keyword, "type"}:
        raise place.refusal(f"{min(others)!r} is not supported beside {keyword!r}", "Merge the two by hand")


def alternatives(place: Place, keywords: set[str]) -> list[Place] | None:
    """None, unless the schema only points to others."""
    for keyword in sorted(keywords & {"$ref", "allOf", "anyOf", "oneOf"}):
        only_beside(keyword, set(), keywords, place)
        if keyword == "$ref":
            return [target(place)]
        return [place.child(keyword, index) for index in range(len(place.schema[keyword]))]
    return None


def tells_apart(name: str, members: list[tuple[int, dict[str, Any]]]) -> bool:
    """Given the properties of each branch's objects: whether this one never has the same value in two branches."""
    owners: dict[str | int, int] = {}
    for branch, properties in members:
        match properties.get(name):
            case {"const": value}:
                values = [value]
            case {"enum": list(values)} if len(values) <= MAX_ALTERNATIVES:
                pass
            case _:
                return False
        if not all(isinstance(each, str | int) and owners.setdefault(each, branch) == branch for each in values):
            return False
    return True


def target(place: Place) -> Place:
    reference = place.schema["$ref"]
    found = Place(place.base, "#", place.base)
    try:
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            found = found.child(int(step) if isinstance(found.schema, list) else step)
    except (LookupError, TypeError, ValueError):
        raise place.refusal(f"'$ref' points to {reference[:80]!r}, which is not there", "Correct it") from None
    return found


def admits(schema: dict[str, Any], types: Names, value: Any) -> bool:
    """Whether a value of an enum also passes the keywords beside it."""
    if "const" in schema and spelling(value) != spelling(schema["const"]):
        return False
    if isinstance(value, str):
        return "string" in types and schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", math.inf)
    if type(value) in (int, float):
        tests = zip(BOUNDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True)
        within = all(test(value, schema[key]) for key, test in tests if key in schema)
        return within and ("integer" if value == int(value) else "number") in types
    return {dict: "object", list: "array", bool: "boolean"}.get(type(value), "null") in types


def spelling(value: Any) -> bytes:
    # Half a surrogate pair has no UTF-8 form; backslashreplace writes it as JSON's own escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
