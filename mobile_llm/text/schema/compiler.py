"""Checks a JSON schema, and turns it into a graph of rules.

The rules describe a subset of what validates: properties come in the schema's order, and an object that lists its
properties gets no others unless `additionalProperties` or `patternProperties` asks for them.
"""

import functools
import json
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema.formats import format_rule
from mobile_llm.text.schema.keywords import (
    KEYWORDS_OF_TYPE,
    TYPES,
    Subschema,
    identity,
    leading_items,
    listed_values,
    named_types,
    type_of,
)
from mobile_llm.text.schema.logic import Conjunction, NormalForm, Unmatched
from mobile_llm.text.schema.numbers import Range, fits_exactly
from mobile_llm.text.schema.patterns import Pattern, PatternError, compile_patterns
from mobile_llm.text.schema.rules import MAX_DEPTH, Array, Choice, Literals, Number, Object, OtherKeys, Rule, String

MAX_BYTES = 128 * 1024
MAX_KEY_PATTERNS = 16  # in one object, since each is compared with all the others
MAX_PATTERN_STEPS = 6_000_000  # of building automata, over a whole schema
KEY_TEXT = r'^[^"\\\x00-\x1f]*$'  # keys are written with no escapes, so that each has one spelling
ANY_STRING = String(0, math.inf)
NOTHING = Subschema(False, "#", None)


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
            "No reply can satisfy the schema. Look for bounds that cross, an empty enum, a required endless $ref, "
            "or a 'oneOf' whose alternatives overlap: use anyOf for those."
        )
    return root


class Compiler:
    def __init__(self) -> None:
        self.normal_form = NormalForm()
        self.choices: dict[frozenset[tuple[int, bool]], tuple[Choice, Sequence[Subschema]]] = {}
        self.rules: dict[frozenset[tuple[int, bool]], tuple[list[Rule], Conjunction]] = {}
        self.pending: list[tuple[Choice, Sequence[Subschema]]] = []  # not recursion: references may chain without limit
        self.users: dict[Rule, list[Rule]] = {}
        self.waiting: dict[Rule, int] = {}  # how many more of its parts must have a value before a rule has one
        self.patterns: set[Pattern] = set()

    def run(self, schema: Any) -> Choice:
        root = self.choice([Subschema(schema, "#", schema)])
        while self.pending:
            choice, parts = self.pending.pop()
            choice.options = self.options(parts)
            self.needs(choice, choice.options, 1)
        for rule in self.waiting:
            if isinstance(rule, Array) and rule.unique and len(rule.items) == 1:
                self.waiting[rule] += count_values(rule.items[0]) < rule.fewest  # then it never gets a value
        self.measure_heights()
        return root

    def choice(self, parts: Sequence[Subschema]) -> Choice:
        """The values that fit all of `parts`. Its options are filled in later."""
        key = frozenset(part.key for part in parts)
        if key not in self.choices:
            self.choices[key] = Choice(), parts
            self.pending.append(self.choices[key])
        return self.choices[key][0]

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

    def options(self, parts: Sequence[Subschema]) -> list[Rule]:
        if len(parts) == 1 and not parts[0].negated:  # a schema that only points to others shares their rules
            if parts[0].keywords() == {"$ref"}:
                return [self.choice([parts[0].target()])]
            if parts[0].keywords() == {"anyOf"}:
                return [self.choice([branch]) for branch in parts[0].children("anyOf")]
        options: dict[Rule, None] = {}
        for conjunction in self.normal_form.conjunctions(parts):
            key = frozenset(part.key for part in conjunction)
            if key not in self.rules:
                self.rules[key] = self.rules_for(conjunction), conjunction
            options |= dict.fromkeys(self.rules[key][0])
        return list(options)

    def rules_for(self, parts: Conjunction) -> list[Rule]:
        schemas = [part.schema for part in parts]
        types = TYPES.intersection(*map(named_types, schemas))
        if lists := [values for values in map(listed_values, schemas) if values is not None]:
            self.normal_form.spend(sum(map(len, lists)) // 4, parts[0])
            common = set.intersection(*(set(map(identity, values)) for values in lists))
            values = [value for value in lists[0] if identity(value) in common and type_of(value) in types]
            return self.literals(self.admitted(values, parts))
        written = {keyword for part in parts if not part.derived for keyword in part.schema}
        if "type" not in written:  # whoever gives `properties` and no type wants an object
            types = types & {name for name, own in KEYWORDS_OF_TYPE.items() if own & written} or types
        rules = self.literals([True, False] * ("boolean" in types) + [None] * ("null" in types))
        if "integer" in types and not (numbers := Range(schemas, integer="number" not in types)).is_empty():
            rules.append(self.needs(Number(numbers)))
        if "string" in types and not (string := self.string(parts)).is_empty():
            rules.append(self.needs(string))
        if "array" in types:
            rules += self.array(parts)
        if "object" in types:
            rules += self.object(parts)
        return rules

    def literals(self, values: list[Any]) -> list[Rule]:
        return [self.needs(Literals(sorted(set(map(spelling, values)))))] if values else []

    def admitted(self, values: list[Any], parts: Conjunction) -> list[Any]:
        """The values of an enum that also pass the keywords beside it."""
        kinds, schemas = set(map(type_of, values)), [part.schema for part in parts]
        for part in parts:
            for kind in kinds & {"object", "array"}:
                for keyword in sorted(KEYWORDS_OF_TYPE[kind] & part.schema.keys()):
                    raise part.refusal(f"{keyword!r} is not supported beside an enum of {kind}s", "Remove one of them")
        if "string" in kinds:
            string = self.string(parts, formats=False)  # our formats are narrower than their definitions
            values = [value for value in values if not isinstance(value, str) or string.admits(value)]
        return [value for value in values if type(value) not in (int, float) or fits_exactly(value, schemas)]

    def string(self, parts: Conjunction, formats: bool = True) -> String:
        shortest, longest = count_limits(parts, "minLength", "maxLength")
        sources = [part.schema["pattern"] for part in parts if "pattern" in part.schema]
        for part in parts:
            if formats and (rule := format_rule(part.schema.get("format", ""), part.schema.get("maxLength"))):
                sources, longest = [*sources, rule[0]], min(longest, rule[1])
        if not sources:
            return String(shortest, longest)
        pattern = self.pattern(sources, parts[0])
        if pattern.distance[0] < shortest:  # the automaton counts, so that it never enters a branch that is too short
            pattern = self.pattern([*sources, rf"^[\x00-\U0010ffff]{{{shortest}}}"], parts[0])
        return String(shortest, longest, pattern)

    def pattern(self, sources: Sequence[str], part: Subschema) -> Pattern:
        required = tuple(each for each in sources if not isinstance(each, Unmatched))
        forbidden = tuple(each for each in sources if isinstance(each, Unmatched))
        try:
            self.patterns.add(pattern := compile_patterns(required, forbidden))
            if sum(each.steps for each in self.patterns) > MAX_PATTERN_STEPS:
                raise PatternError("needs too many states, with the schema's other patterns")
        except PatternError as error:
            advice = "Simplify it, or check that part of the reply yourself"
            raise part.refusal(f"the 'pattern' {(required + forbidden)[0][:60]!r} {error}", advice) from None
        return pattern

    def array(self, parts: Conjunction) -> list[Rule]:
        each = list(map(leading_items, parts))
        items = []
        for index in range(max((len(first) for first, _ in each), default=0) + 1):
            found = (first[index] if index < len(first) else rest for first, rest in each)
            items.append(self.choice(list(filter(None, found))))
        fewest, most = count_limits(parts, "minItems", "maxItems")
        rule = Array(items, fewest, most, any(part.schema.get("uniqueItems") for part in parts))
        return [self.needs(rule, items[:fewest])] if fewest <= most else []

    def object(self, parts: Conjunction) -> list[Rule]:
        written = [part.schema for part in parts if not part.derived]
        required = dict.fromkeys(name for part in parts for name in part.schema.get("required", ()))
        is_open = not any("properties" in schema for schema in written) or any(
            schema.get("additionalProperties", False) is not False for schema in written
        )
        key_schemas = [part.child("propertyNames") for part in parts if "propertyNames" in part.schema]
        key_rules = self.options([*key_schemas, parts[0].derive({"type": "string"})]) if key_schemas else [ANY_STRING]
        key_enum = [json.loads(text) for rule in key_rules if isinstance(rule, Literals) for text in rule.texts]
        offered = dict.fromkeys([*(name for each in written for name in each.get("properties", ())), *required])
        # Derived schemas restrict names too, and these must not slip in as unlisted keys.
        mentioned = [name for part in parts for name in part.schema.get("properties", ())]
        names = list(dict.fromkeys([*offered, *mentioned, *key_enum]))
        for part in parts:
            self.normal_form.spend(len(names) // 4, part)

        values, valid = [], set(key_enum)
        for name in names:
            is_valid = name in valid or any(isinstance(rule, String) and rule.admits(name) for rule in key_rules)
            is_allowed = is_valid and (is_open or name in offered)
            values.append(self.choice(self.property_schemas(parts, name) if is_allowed else [NOTHING]))
        positions = {spelling(name): position for position, name in enumerate(names)}
        needed = sorted(positions[spelling(name)] for name in required)
        others = self.other_keys(parts, is_open, key_schemas)
        fewest, most = count_limits(parts, "minProperties", "maxProperties")
        if max(fewest, len(needed)) > most or (fewest > len(names) and not others):
            return []
        members: list[Rule] = [values[position] for position in needed]
        if fewest > len(needed):  # at least one optional property must have a value too
            optional = [value for name, value in zip(names, values, strict=True) if name not in required]
            any_optional = Choice([*optional, *(other.values for other in others)])
            members.append(self.needs(any_optional, any_optional.options, 1))
        return [self.needs(Object(sorted(positions), positions, values, needed, others, fewest, most), members)]

    def property_schemas(self, parts: Conjunction, name: str) -> list[Subschema]:
        """The schemas that apply to a property of this name."""
        found = []
        for part in parts:
            own = [part.child("properties", name)] if name in part.schema.get("properties", ()) else []
            for source in part.schema.get("patternProperties", ()):
                if self.pattern([source], part).matches(name):
                    own.append(part.child("patternProperties", source))
                elif not self.pattern([Unmatched(source)], part).matches(name):  # the dialects disagree
                    own.append(NOTHING)
            found += own or ([part.child("additionalProperties")] if "additionalProperties" in part.schema else [])
        return found

    def other_keys(self, parts: Conjunction, is_open: bool, key_schemas: list[Subschema]) -> list[OtherKeys]:
        """A key that is not listed matches just one of the `patternProperties` or, in an open object, none."""
        sources = list(dict.fromkeys(source for part in parts for source in part.schema.get("patternProperties", ())))
        if len(sources) > MAX_KEY_PATTERNS:
            raise parts[0].refusal(f"'patternProperties' has more than {MAX_KEY_PATTERNS} patterns", "Use fewer")
        is_open &= not sources or any("additionalProperties" in part.schema for part in parts)
        others = []
        for matched in [*sources, *[None] * is_open]:
            found = []
            for part in parts:
                if matched is not None and matched in part.schema.get("patternProperties", ()):
                    found.append(part.child("patternProperties", matched))
                elif "additionalProperties" in part.schema:
                    found.append(part.child("additionalProperties"))
            if not sources and not key_schemas:
                return [OtherKeys(None, self.choice(found))]
            patterns = [KEY_TEXT, *(source if source == matched else Unmatched(source) for source in sources)]
            keys = [*key_schemas, *(parts[0].derive({"type": "string", "pattern": each}) for each in patterns)]
            others += [OtherKeys(rule, self.choice(found)) for rule in self.options(keys) if isinstance(rule, String)]
        return others


def count_limits(parts: Conjunction, fewest: str, most: str) -> tuple[int, float]:
    low = max((part.schema.get(fewest, 0) for part in parts), default=0)
    return int(low), min((part.schema.get(most, math.inf) for part in parts), default=math.inf)


def count_values(choice: Choice) -> float:
    """At least as many as the distinct values that fit."""
    rules: list[Rule] = [choice]
    seen, count = set(rules), 0.0
    for rule in rules:
        if isinstance(rule, Choice):
            rules += set(rule.options) - seen
            seen.update(rule.options)
        elif isinstance(rule, Number):
            count += (rule.range.high - rule.range.low) // rule.range.step + 1
        else:
            count += len(rule.texts) if isinstance(rule, Literals) else math.inf
    return count


def spelling(value: Any) -> bytes:
    # Half a surrogate pair has no UTF-8 form; backslashreplace writes it as JSON's own escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
