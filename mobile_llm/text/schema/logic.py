"""Puts a schema in disjunctive normal form, free of `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies.

The result is a list of conjunctions: a value is valid if it fits all the schemas of one, those keywords aside.
A negation becomes a choice among ways to fail the negated schema. Some ways are missing, so a valid value may be lost,
but an invalid one is never gained.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from mobile_llm.text.schema.keywords import (
    DEPENDENCIES,
    MAX_ALTERNATIVES,
    TYPES,
    Subschema,
    identity,
    is_number,
    leading_items,
    listed_values,
    named_types,
    type_of,
)
from mobile_llm.text.schema.numbers import bounds_of

MAX_STEPS = 200_000  # over a whole schema, since alternatives that stand side by side multiply
LOGICAL = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", *DEPENDENCIES}
OPPOSITE_BOUND = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
OPPOSITE_BOUND |= {opposite: bound for bound, opposite in OPPOSITE_BOUND.items()}
COUNTED = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
COUNTED["object"] = "minProperties", "maxProperties"

Conjunction = tuple[Subschema, ...]
Clause = list[Conjunction]  # one of these must hold
Key = tuple[int, bool]


class Pending(NamedTuple):
    clause: Clause
    ancestors: frozenset[Key] = frozenset()  # the schemas that led here, to notice a reference that circles


class NormalForm:
    def __init__(self) -> None:
        self._steps = 0
        # Kept, so that a derived schema is one object however often it is met, and recursion comes to an end.
        self._clauses: dict[Key, tuple[Subschema, list[Clause]]] = {}

    def spend(self, steps: int, part: Subschema) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            problem = "'oneOf', 'anyOf' and their like combine in too many ways"
            raise part.refusal(problem, "Use fewer, or give each alternative a property with a const of its own")

    def conjunctions(self, parts: Sequence[Subschema]) -> Iterator[Conjunction]:
        stack: list[tuple[Conjunction, list[Pending]]] = [((), [Pending([(part,)]) for part in parts])]
        while stack:
            chosen, pending = stack.pop()
            if not pending:
                for part in chosen:
                    self.spend(2, part)
                yield tuple(part for part in chosen if not part.negated and part.keywords() - LOGICAL)
                continue
            # What needs no choice comes first, and negations last: by then most hold already.
            at = min(range(len(pending)), key=lambda index: rank(pending[index].clause))
            (clause, ancestors), rest = pending[at], pending[:at] + pending[at + 1 :]
            self.spend(1 + len(clause) + (len(pending) + len(ancestors) + len(chosen)) // 4, parts[0])
            for alternative in reversed(clause):
                if len(alternative) != 1:
                    stack.append((chosen, [*(Pending([(part,)], ancestors) for part in alternative), *rest]))
                elif alternative[0].key not in ancestors:
                    stack += self._with(alternative[0], chosen, rest, ancestors | {alternative[0].key})

    def _with(
        self, part: Subschema, chosen: Conjunction, rest: list[Pending], ancestors: frozenset[Key]
    ) -> list[tuple[Conjunction, list[Pending]]]:
        """The search's state after adding one schema, or nothing if no value is left."""
        part.keywords()
        if isinstance(part.schema, bool):
            return [(chosen, rest)] if part.schema != part.negated else []
        if any(each.key == part.key for each in chosen):
            return [(chosen, rest)]
        schemas = [each.schema for each in chosen if not each.negated]
        if part.negated and excludes(schemas, part.schema):
            return [(chosen, rest)]
        if not part.negated and (excludes(schemas, part.schema) or forbids([*schemas, part.schema])):
            return []
        if part.key not in self._clauses:
            self._clauses[part.key] = part, [failures(~part)] if part.negated else list(self._implied(part))
        return [((*chosen, part), [*(Pending(clause, ancestors) for clause in self._clauses[part.key][1]), *rest])]

    def _implied(self, part: Subschema) -> Iterator[Clause]:
        schema = part.schema
        if "$ref" in schema:
            yield [(part.target(),)]
        if "allOf" in schema:
            yield [tuple(part.children("allOf"))]
        if "anyOf" in schema:
            yield [(branch,) for branch in part.children("anyOf")]
        if "oneOf" in schema:
            branches = part.children("oneOf")
            if len(branches) > 1 and (tag := self._discriminator(branches)) is not None:
                tagged = part.derive({"type": "object", "required": [tag]})
                yield [(branch, tagged) for branch in branches]
            else:
                self.spend(len(branches) ** 2, part)
                yield [(branch, *(~other for other in branches if other is not branch)) for branch in branches]
        if "not" in schema:
            yield [(~part.child("not"),)]
        if "if" in schema:
            then, otherwise = ([part.child(key)] if key in schema else [] for key in ("then", "else"))
            yield [(part.child("if"), *then), (~part.child("if"), *otherwise)]
        for name, needed in dependencies(part):
            yield [(part.derive({"properties": {name: False}}),), (part.derive({"required": [name]}), needed)]

    def _discriminator(self, branches: list[Subschema]) -> str | None:
        """A property whose value tells the branches apart. No object that has it fits two, so oneOf acts as anyOf."""
        pending, members = list(enumerate(branches)), list[tuple[int, dict[str, Any]]]()
        for branch, part in pending:
            keywords = part.keywords()
            self.spend(10, part)
            if "properties" in keywords:
                members.append((branch, part.schema["properties"]))
            elif "$ref" in keywords:
                pending.append((branch, part.target()))
            elif unions := sorted(keywords & {"anyOf", "oneOf"}):
                pending += [(branch, each) for each in part.children(unions[0])]
                self.spend(len(part.schema[unions[0]]), part)
            else:
                return None
        return next((name for name in (members[0][1] if members else ()) if tells_apart(name, members)), None)


def rank(clause: Clause) -> tuple[bool, bool]:
    """Lower is decided sooner."""
    is_negation = bool(clause) and all(each and (each[0].negated or each[0].derived) for each in clause)
    return is_negation, len(clause) > 1


def tells_apart(name: str, members: list[tuple[int, dict[str, Any]]]) -> bool:
    """Given the properties of each branch's objects: whether this one never has the same value in two branches."""
    owners: dict[Any, int] = {}
    for branch, properties in members:
        values = values_of(properties.get(name))
        if values is None or any(owners.setdefault(value, branch) != branch for value in values):
            return False
    return True


def values_of(schema: Any) -> set[Any] | None:
    """The identities of the values that a schema, not yet checked, lists. None if it lists none, or very many."""
    if not isinstance(schema, dict) or not isinstance(schema.get("enum", []), list):
        return None
    values = listed_values(schema)
    return None if values is None or len(values) > MAX_ALTERNATIVES else set(map(identity, values))


def excludes(schemas: list[dict[str, Any]], other: dict[str, Any]) -> bool:
    """Whether it is plain that a value which fits `schemas` cannot fit `other`. It only prunes the search."""
    types = TYPES.intersection(*map(named_types, schemas))
    if not types & named_types(other):
        return True
    if types != {"object"}:
        return False
    required = {name for schema in schemas for name in schema.get("required", ())}
    for schema in schemas:
        properties = schema.get("properties", {})
        if any(properties.get(name) is False for name in other.get("required", ())):
            return True
        for name in required & properties.keys() & other.get("properties", {}).keys():
            ours, theirs = values_of(properties[name]), values_of(other["properties"][name])
            if ours is not None and theirs is not None and not ours & theirs:
                return True
    is_closed = other.get("additionalProperties") is False and "patternProperties" not in other
    return is_closed and bool(required - other.get("properties", {}).keys())


def forbids(schemas: list[dict[str, Any]]) -> bool:
    """Whether the last of these shuts out a property that the objects of the others require."""
    absent = {name for name, value in schemas[-1].get("properties", {}).items() if value is False}
    only_objects = bool(absent) and TYPES.intersection(*map(named_types, schemas)) == {"object"}
    return only_objects and any(absent.intersection(schema.get("required", ())) for schema in schemas)


def dependencies(part: Subschema) -> Iterator[tuple[str, Subschema]]:
    """A property's name, and what an object that has it must fit."""
    for keyword in DEPENDENCIES:
        for name, value in part.schema.get(keyword, {}).items():
            yield name, part.derive({"required": value}) if isinstance(value, list) else part.child(keyword, name)


def failures(part: Subschema) -> Clause:
    """Ways for a value to fail a schema."""
    schema = part.schema
    if "$ref" in schema:  # before 2019-09, the keywords beside it do not count
        return [(~part.target(),)]
    ways: Clause = [(part.derive(each),) for each in simple_failures(part)]
    ways += [(~each,) for each in part.children("allOf")]
    ways += [tuple(~each for each in part.children(keyword)) for keyword in ("anyOf", "oneOf") if keyword in schema]
    ways += [(part.child("not"),)] if "not" in schema else []
    if "if" in schema:
        conditions = {"then": part.child("if"), "else": ~part.child("if")}
        ways += [(condition, ~part.child(key)) for key, condition in conditions.items() if key in schema]
    ways += [(part.derive({"type": "object", "required": [name]}), ~needed) for name, needed in dependencies(part)]
    return ways


def simple_failures(part: Subschema) -> Iterator[dict[str, Any]]:
    """Schemas whose values each fail one keyword."""
    schema, types = part.schema, named_types(part.schema)
    if others := TYPES - types - ({"number"} if "integer" in types else set()):  # 1.0 would count as an integer
        yield {"type": sorted(others)}
    if (values := listed_values(schema)) is not None:
        yield from other_values(values)
    for keyword, bound in bounds_of(schema):
        yield {"type": "number", OPPOSITE_BOUND[keyword]: bound}
    for kind, (fewest, most) in COUNTED.items():
        yield from [{"type": kind, most: schema[fewest] - 1}] if schema.get(fewest) else []
        yield from [{"type": kind, fewest: schema[most] + 1}] if most in schema else []
    if "pattern" in schema:
        yield {"type": "string", "pattern": Unmatched(schema["pattern"])}
    required = schema.get("required", [])
    for name in required:
        yield {"type": "object", "properties": {name: False}}
    for name in schema.get("properties", {}):
        yield {"type": "object", "required": [name], "properties": {name: ~part.child("properties", name)}}
    first, rest = leading_items(part)
    for index, item in enumerate([*first, *filter(None, [rest])]):
        yield {"type": "array", "minItems": index + 1, "prefixItems": [*[True] * index, ~item]}


def other_values(values: list[Any]) -> Iterator[dict[str, Any]]:
    """Schemas for the values that are not among these."""
    kinds, known = set(map(type_of, values)), set(map(identity, values))
    yield {"enum": [value for value in (True, False, None) if identity(value) not in known]}
    yield {"type": sorted({"object", "array", "string"} - kinds)}
    if "string" in kinds:
        texts = "|".join(re.escape(value) for value in values if isinstance(value, str))
        yield {"type": "string", "pattern": Unmatched(f"^(?:{texts})$")}
    for low, high in pairwise([-math.inf, *sorted(set(filter(is_number, values))), math.inf]):
        yield {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}


class Unmatched(str):
    """In a derived schema: a pattern that the string must not match."""
