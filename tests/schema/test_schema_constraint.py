"""The constraint against the jsonschema package, by random walks through random schemas."""

import datetime
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema import Constraint, Schema, Vocabulary, automaton, can_write, constraint

WORDS = ['{"', '":', '": "', '",', '"}', '"]', '":1,"a"', "a\n", "\n  ", "true", "null", "12", "-0", ".5", "e+", "ab"]
WORDS += ["abcd", "é", "你好", "🙂", '\\"', "\\n", "\\ud83d", "\\ude42", "\\u00e9", '""', "[]", "{}", "},{", 'é"']
BROKEN = [b"\xe4\xbd", b"\xa0\xe5", b"a\xf0\x9f", b"\xed\xa0", b"\xe0\x80", b"\xc0\x80", b"\xf4\x90", b'\xbd"', b""]
TOKENS = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS] + BROKEN + [b"ab"]
# Mostly punctuation, so that walks close what they open.
WEIGHTS = np.array([60 if text in (b'"', b"}", b"]", b",") else 6 if len(text) > 1 else 1 for text in TOKENS])
NAMES = ["a", "ab", "b", "", 'q"', "é", "type", "$ref"]
VALUES = [1, 12, 1.5, -3, 2.0, "a", "ab", "", "é\n", None, True, [1, "a"], {"a": None}]
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}


def accepts(schema, text):
    return can_write(Schema(schema), text)


def random_schema(rng, depth=0):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.5}

    def inner():
        return random_schema(rng, depth + 1)

    def bound():
        return rng.choice([0, 1, -1, 0.1, -0.25, 7, 99.5, 100, -1000, 2**53 + 1, 1e18, -1e300])

    kind = rng.choice([4, 5, 6, 6] if depth == 0 else range(9 if depth < 3 else 4))
    if kind == 0:
        return {"type": "string"} | some(minLength=rng.randrange(3), maxLength=rng.randrange(5))
    if kind == 1:
        bounds = rng.sample(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], rng.randrange(3))
        return {"type": rng.choice(["integer", "number"])} | {key: bound() for key in bounds}
    if kind == 2:
        return {"enum": rng.sample(VALUES, 5)} | some(type=["string", "integer", "array"], maxLength=1, minimum=2)
    if kind == 3:
        return rng.choice([True, False, {}, {"type": ["boolean", "null"]}, {"const": rng.choice(VALUES)}])
    if kind == 4:
        return {"type": "array"} | some(items=inner(), prefixItems=[inner()], minItems=rng.randrange(3), maxItems=3)
    if kind == 5:
        return {"anyOf": [inner() for _ in range(3)]} | some(type=["object", "string", "integer", "array"])
    if kind == 6:
        properties = {name: inner() for name in rng.sample(NAMES, 3)}
        return {"type": "object", "properties": properties} | some(
            required=rng.sample(NAMES, 2), additionalProperties=inner()
        )
    return {"type": "array", "items": {"$ref": "#"}} if kind == 7 else {"type": "object"}


PATTERNS = ["^a", "b$", "^(ab|é)+$", r"^\d{1,2}$", "^[^a]?$", r'["\n]', "^[ab]$"]


def random_rich_schema(rng, depth=0):
    """Keywords of every kind side by side, with combinations of such schemas."""

    def inner():
        return random_rich_schema(rng, depth + 1) if depth < 2 else rng.choice([True, False, {"type": "integer"}])

    def several():
        return [inner() for _ in range(rng.randrange(1, 4))]

    def names():
        return rng.sample(NAMES[:3], rng.randrange(1, 3))

    makers = {
        "type": lambda: rng.sample(["string", "integer", "number", "array", "object", "boolean"], 2),
        "enum": lambda: rng.sample(VALUES[:-2], 4),
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([2, 3, 0.25]),
        "uniqueItems": lambda: True,
        "required": names,
        "properties": lambda: {name: inner() for name in names()},
        "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
        "propertyNames": lambda: rng.choice([{"enum": names()}, {"pattern": rng.choice(PATTERNS)}, {"maxLength": 1}]),
        "dependentRequired": lambda: {"a": names()},
        **dict.fromkeys(["minLength", "maxLength", "maxItems", "minimum", "maximum"], lambda: rng.randrange(4)),
        **dict.fromkeys(["minItems", "minProperties", "maxProperties"], lambda: rng.randrange(2)),
        **dict.fromkeys(["items", "additionalProperties", "not", "if", "then", "else"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], several),
    }
    return {key: makers[key]() for key in rng.sample(list(makers), rng.randrange(1, 7 - 2 * depth))}


def without_duplicates(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def check_mask(walk):
    """Both shortcuts against a plain walk through each token's bytes."""
    tokens = range(len(walk.vocabulary.token_bytes))
    expected = [walk.after(token) is not None for token in tokens]
    assert walk.mask().tolist() == [walk.allows(token) for token in tokens] == expected
    scores = np.random.default_rng(sum(expected)).integers(40, size=len(tokens)).astype(np.float32)  # with many ties
    for most in (1, 5):
        bar, partial = min(sorted(scores[expected])[-most:], default=0), walk.mask(scores, most)
        assert (partial <= expected).all() and (partial == expected)[scores >= bar].all()


def random_reply(schema, vocabulary, rng, check_masks):
    walk, text = Constraint(schema, vocabulary), b""
    for _ in range(400):
        mask = walk.mask()  # raises at a dead end
        if check_masks:
            check_mask(walk)
        if walk.complete and (not mask.any() or rng.random() < 0.3):
            return text
        assert not walk.finished
        token = rng.choices(range(len(TOKENS)), (WEIGHTS * mask).tolist())[0]
        walk.advance(token)
        text += TOKENS[token]
    return None


@pytest.mark.parametrize("make", [random_schema, random_rich_schema])
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))])
def test_every_finished_walk_validates(seed, make):
    rng, vocabulary, finished = random.Random(seed), Vocabulary(TOKENS), 0
    for _ in range(30):
        schema = make(rng)
        try:
            compiled = Schema(schema)
        except MobileLLMError as error:
            assert "No reply can satisfy" in str(error)
            continue
        for attempt in range(4):
            if (text := random_reply(compiled, vocabulary, rng, attempt == 0)) is not None:
                value = json.loads(text.decode(), object_pairs_hook=without_duplicates)
                json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogate, no infinity
                Draft202012Validator(schema).validate(value)
                finished += 1
    assert finished > 60


def test_what_pydantic_describes_it_can_read_back():
    class Colour(enum.Enum):
        RED = "red"
        NONE = 0

    class Dog(pydantic.BaseModel):
        kind: Literal["dog", "puppy"] = "dog"  # with a default it is not required, yet the union needs it
        age: int | None = pydantic.Field(None, gt=0, le=30)

    class Tabby(pydantic.BaseModel):
        kind: Literal["cat"]
        coat: Literal[1] = 1

    class Manx(pydantic.BaseModel):
        kind: Literal["cat"]
        coat: Literal[2] = 2

    cat = Annotated[Tabby | Manx, pydantic.Field(discriminator="coat")]

    class Home(pydantic.BaseModel):
        pet: Dog | cat = pydantic.Field(discriminator="kind")
        door: Colour = pydantic.Field(Colour.RED, description="Its colour")
        place: tuple[float, Annotated[str, pydantic.Field(min_length=1, max_length=2)]]
        rooms: dict[str, bool] = {}

    schema, rng, vocabulary = Home.model_json_schema(), random.Random(0), Vocabulary(TOKENS)
    texts = [text for _ in range(25) if (text := random_reply(Schema(schema), vocabulary, rng, False))]
    for text in texts:
        Draft202012Validator(schema).validate(json.loads(text))
    assert {type(Home.model_validate_json(text).pet) for text in texts} == {Dog, Tabby, Manx}


@pytest.mark.parametrize(
    ("kind", "usual"),
    [
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2025-12-31T23:59:59.5+01:00"),
        (datetime.time, "08:30:00Z"),
        (datetime.timedelta, "P1DT2H30M"),
        (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (pydantic.EmailStr, "ana.o'neil+x@mail.example.com"),
        (pydantic.HttpUrl, "https://example.com:8080/a%20b?c=d#e"),
        (pydantic.AnyUrl, "mailto:ana@example.com"),
        (ipaddress.IPv4Address, "192.168.0.255"),
        (ipaddress.IPv6Address, "2001:db8::1"),
        (re.Pattern, r"^[a-z]+(\d|x)?$"),
        (Annotated[str, pydantic.Field(pattern=r"^É[\p{Zs}a-z]+$", max_length=5)], "É mil"),
        (Annotated[float, pydantic.Field(multiple_of=0.01, ge=0, le=100)], 19.99),
        (Annotated[int, pydantic.Field(multiple_of=5, gt=-12)], -10),
        (set[Literal["a", "ab", 1]], ["ab", 1, "a"]),
        (dict[Literal["a", "b"], bool], {"b": True}),
    ],
)
def test_pydantics_types_read_back(kind, usual):
    adapter, rng, vocabulary = pydantic.TypeAdapter(kind), random.Random(0), Vocabulary(TOKENS)
    schema = Schema(adapter.json_schema())
    assert can_write(schema, json.dumps(usual))
    texts = [text for number in range(20) if (text := random_reply(schema, vocabulary, rng, number == 0))]
    assert texts
    for text in texts:
        adapter.validate_json(text)


def test_dates_follow_the_calendar():
    schema = Schema({"format": "date"})
    for year, month, day in itertools.product([0, 1900, 2000, 2023, 2024], range(14), [0, 1, 28, 29, 30, 31, 32]):
        try:
            exists = bool(datetime.date(year, month, day))
        except ValueError:
            exists = False
        assert can_write(schema, f'"{year:04}-{month:02}-{day:02}"') == exists


@pytest.mark.parametrize(
    "pattern",
    ["ab", "^a|b$", "^(a|bb)*$", r"^\w\W?$", "^[^a1]{2,3}", "(^a)?1$", r"^(?=.*1)(?!a)[ab1]+$", "a+?(?:b{2,})", r"\\"],
)
def test_patterns_search_as_pythons_do(pattern):
    wanted, unwanted = Schema({"pattern": pattern, "minLength": 2}), None
    if "?=" not in pattern:
        unwanted = Schema({"type": "string", "not": {"pattern": pattern}})
    for text in ("".join(each) for length in range(4) for each in itertools.product("ab1\\", repeat=length)):
        found = re.search(pattern, text) is not None
        assert can_write(wanted, json.dumps(text)) == (found and len(text) >= 2), text
        assert unwanted is None or can_write(unwanted, json.dumps(text)) != found, text


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"uniqueItems": True}, '[1,true,"1",[1],[1,1],{"a":1}]', ["[1,1.0]", '["a","\\u0061"]', "[[1],[ 1]]"]),
        ({"uniqueItems": True}, '[{"a":1,"b":2},{"a":2,"b":1}]', ['[{"a":1,"b":2},{"b":2,"a":1}]']),
        ({"allOf": [{"multipleOf": 4}, {"multipleOf": 6}, {"type": "integer"}]}, "-24", ["8", "18"]),
        ({"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": {"minimum": 3}}}, "4", ["2", "6"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 1}, "null", ['"ab"']),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}], "required": ["a"]}, '{"a":1,"b":2}', ["{}"]),
        ({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"b":1}', ['{"a":1,"b":1}', "{}"]),
        ({"minimum": 1, "exclusiveMinimum": True}, "1.5", ["1"]),
        ({"items": [{"const": 1}], "additionalItems": False}, "[1]", ["[1,1]"]),
        ({"patternProperties": {"^x": {"type": "null"}}, "minProperties": 1}, '{"x1":null}', ['{"x1":1}', "{}"]),
        ({"type": "string", "format": "colour", "x-order": 1, "nullable": False}, '"any"', ["1"]),
    ],
)
def test_keywords(schema, good, bad):
    assert [accepts(schema, text) for text in (good, *bad)] == [True] + [False] * len(bad)


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({"enum": ["a", "ab", "abcd", 1, 12]}, 5),
        ({"type": "integer", "minimum": 9, "maximum": 12}, 4),
        ({"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.5}, 3),
        ({"pattern": "^[aé]b?$"}, 4),
        ({"properties": {"a": {"type": "boolean"}, "b": {"const": "ab"}}, "required": ["a"]}, 4),
    ],
)
def test_distinct_items_can_all_be_written_with_no_dead_end(items, count):
    schema = {"items": items, "uniqueItems": True, "minItems": count}
    for seed in range(3):
        value = json.loads(random_reply(Schema(schema), Vocabulary(TOKENS), random.Random(seed), True))
        Draft202012Validator(schema).validate(value)


def test_a_reply_may_continue_a_prefill():
    schema, vocabulary = Schema({"properties": {"a": {"enum": ["xy"]}}}), Vocabulary(TOKENS)
    assert np.flatnonzero(Constraint(schema, vocabulary, '{"a": "x').mask()).tolist() == [ord("y")]
    with pytest.raises(MobileLLMError, match="no such start"):
        Constraint(schema, vocabulary, "Sure!")


@pytest.mark.parametrize(
    ("written", "wanted", "instead"),
    [
        (b'{"a":"x', b'",', b'"'),
        (b'{"a":"x', b'.",', b'."'),
        (b'{"a":"x', b'!"}\n', b'"'),
        (b'{"a":"x', b"", b'"'),  # the end of the turn
        (b'{"a":"x', b'"}', None),  # allowed as it is
        (b'{"a":"x', b' "Hi', None),  # the model is not done
        (b'{"a":"', b'",', None),  # too short to close
        (b'{"a":', b"", None),
    ],
)
def test_a_forbidden_end_of_a_string_becomes_its_closing_quote(written, wanted, instead):
    tokens = [*TOKENS, b'.",', b'."', b'!"}\n', b' "Hi']
    walk = Constraint(Schema({"properties": {"a": {"minLength": 1}}}), Vocabulary(tokens))
    for byte in written:
        walk.advance(byte)
    assert walk.closing_instead(tokens.index(wanted), not wanted) == (instead and tokens.index(instead))


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 1, "maximum": 5},
        {"exclusiveMinimum": -12, "exclusiveMaximum": 0},
        {"minimum": 0.1, "exclusiveMaximum": 100},
        {"exclusiveMinimum": 0.1},
        {"minimum": 95, "maximum": 105.25},
        {"maximum": -7.5},
    ],
)
def test_bounds_are_exact_in_both_directions(kind, bounds):
    schema = {"type": kind} | bounds
    texts = [str(number) for number in range(-20, 110)] + ["1000", "-1000"]
    if kind == "number":
        texts += ["0.1", "0.10000000000000001", "0.1000000000000001", "0.09", "-7.5", "-7.49", "105.25", "105.251"]
        texts += ["99.999999999999999999", "99.9999", "5.0", "5.01", "-0.001", "-12.0", "-11.99"]
        texts += ["-0.0", "-12.01", "-8.25", "-7.51", "0.11", "105.249", "105.26", "4.999"]
        assert not accepts(schema, "2.5e9") and not accepts(schema, "-8.5e9")
    for text in texts:
        assert accepts(schema, text) == Draft202012Validator(schema).is_valid(json.loads(text)), text


@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])
@pytest.mark.parametrize("ascii_only", [True, False])
def test_the_usual_ways_of_writing_json_are_accepted(style, ascii_only):
    value = {"a": [1, -2.5e-07, {}, [], {"b": None}], "text": 'é你🙂\n"\\', "c": {"d": [True, False]}}
    assert accepts({"type": "object"}, json.dumps(value, ensure_ascii=ascii_only, **style))


@pytest.mark.parametrize(
    "text",
    [
        '{"a":1,"a":2}',
        '{"a":1,"\\u0061":2}',
        "[1,]",
        '{"a":1,}',
        "01",
        "1.",
        "1e999",
        '"\\ud83d"',
        '"\\ude42"',
        '"\n"',
        "[" + " " * 2 + "]",
        "[\n\n]",
        "[\n" + " " * 33 + "]",
        "1 ",
    ],
)
def test_bad_json_and_endless_whitespace_are_not(text):
    assert not accepts(True, text)


@pytest.mark.parametrize("broken", [b"\xed\xa0", b"\xe0\x80", b"\xc0\x80", b"\xf4\x90", b"\xff", b"\x80"])
def test_strings_hold_only_utf8(broken):
    walk = Constraint(Schema({"type": "string"}), Vocabulary(TOKENS))
    walk.advance(ord('"'))
    assert not walk.mask()[TOKENS.index(broken)]


def test_length_counts_characters():
    schema = {"type": "string", "minLength": 2, "maxLength": 2}
    assert accepts(schema, '"🙂\\ud83d\\ude42"')
    assert not accepts(schema, '"🙂"')
    assert not accepts(schema, '"a\\nb"')


def test_optional_properties_may_be_skipped_and_required_ones_not():
    schema = {"properties": {"a": {}, "b": {}, "c": {}}, "required": ["b"]}
    texts = ['{"b":1}', '{"a":1,"b":1}', '{"b":1,"c":1}', '{"a":1}', '{"a":1,"c":1}', '{"b":1,"z":1}']
    assert [accepts(schema, text) for text in texts] == [True, True, True, False, False, False]
    assert accepts(schema | {"additionalProperties": True}, '{"b":1,"z":1}')
    assert not accepts(schema | {"additionalProperties": True}, '{"b":1,"b":1}')


def test_recursion_stops_at_the_depth_limit_without_a_dead_end():
    assert accepts(TREE, '{"kids":[' * 32 + "]}" * 32)
    walk = Constraint(Schema(TREE), Vocabulary(TOKENS))
    for byte in b'{"kids":[' * 32:
        walk.advance(byte)
    assert not walk.allows(ord("{"))
    assert walk.allows(ord("]"))


def test_a_reference_is_relative_to_the_nearest_id():
    inner = {"$id": "inner", "$ref": "#/$defs/x", "$defs": {"x": {"const": 2}}}
    schema = {"type": "array", "items": inner, "$defs": {"x": {"const": 1}}}
    assert Draft202012Validator(schema).is_valid([2])
    assert accepts(schema, "[2]")
    assert not accepts(schema, "[1]")


def test_ambiguous_alternatives_do_not_multiply():
    vocabulary = Vocabulary(TOKENS)
    schema = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": most} for most in (1, 2, 3)]}
    walk = Constraint(Schema(schema), vocabulary)
    for byte in b"[" * 60 + b"]" * 60:
        if byte == ord("]") and not vocabulary.masks:
            check_mask(walk)
        walk.advance(byte)
    assert walk.finished
    assert sum(len(frames) for frames in vocabulary.automaton.states) < 20_000


def test_alternatives_that_do_multiply_are_refused_and_ones_told_apart_are_not():
    strings = {"anyOf": [{"maxLength": most} for most in range(64)]}
    lists = [{"items": {"anyOf": [{"$ref": "#/$defs/strings"}, {"minLength": n}]}} for n in range(64)]
    with pytest.raises(MobileLLMError, match="1024 alternatives"):
        accepts({"anyOf": lists, "$defs": {"strings": strings}}, '[""]')
    tagged = [{"properties": {"k": {"const": number}, "v": lists[number % 64]}} for number in range(256)]
    assert accepts({"oneOf": tagged, "$defs": {"strings": strings}}, '{"k": 17, "v": [""]}')


def test_masks_are_exact_around_duplicate_keys_and_shared_elsewhere():
    vocabulary = Vocabulary([*TOKENS, b'"a"', b'bc"', b'c":1,"abc"', b'1,"x"', b'ed"'])
    walk = Constraint(Schema({"properties": {"listed": {}}, "additionalProperties": True}), vocabulary)

    def write(text):
        for byte in text:
            check_mask(walk)
            walk.advance(byte)

    write(b'{"abc":1,"a":{"a":1,"x":2},"ab":1,"abcd":1,"lister":1,"x":1,"y":1,"long name":1,"other name":1')
    masks = len(vocabulary.masks)
    write(b',"one more name":1,"the last name":1')
    assert len(vocabulary.masks) == masks


def test_masks_are_exact_around_item_counts_and_shared_elsewhere():
    vocabulary = Vocabulary([*TOKENS, b"1,1,1]", b",1,1]", b"1,1,1,", b",1,1,1"])
    walk = Constraint(Schema({"items": {"const": 1}, "minItems": 30, "maxItems": 60}), vocabulary)
    for byte in b"[" + b"1," * 59 + b"1]":
        check_mask(walk)
        walk.advance(byte)
    assert len(vocabulary.masks) < 30


def test_caches_are_bounded_and_forgetting_changes_nothing(monkeypatch):
    schema = Schema({"type": "object", "required": ["a", "b"]})
    expected = [random_reply(schema, Vocabulary(TOKENS), random.Random(seed), False) for seed in range(2)]
    monkeypatch.setattr(automaton, "MAX_REMEMBERED", 300)
    monkeypatch.setattr(constraint, "MAX_MASKS", 3)
    vocabulary = Vocabulary(TOKENS)
    assert [random_reply(schema, vocabulary, random.Random(seed), False) for seed in range(2)] == expected
    assert len(vocabulary.masks) == 3
    assert len(vocabulary.automaton.states) < 400


def test_a_vocabulary_that_cannot_spell_the_schema_is_named():
    with pytest.raises(MobileLLMError, match="no token"):
        Constraint(Schema({"type": "object"}), Vocabulary([b"a", b""])).mask()


def nested(levels):
    schema = {}
    for _ in range(levels):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"zip": {"type": "string", "pattern": r"(.)\1"}}}, "#/properties/zip.*'pattern'.*backref"),
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": "a.{40}$"}, "too many states"),
        ({"pattern": "((a{999}){999}){999}"}, "repeats too much"),
        ({"pattern": "(" * 5000 + ")" * 5000}, "too deeply"),
        ({"type": "string", "format": "date", "maxLength": 9}, "No reply"),
        ({"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, "No reply"),
        ({"type": "integer", "minimum": 1, "maximum": 6, "multipleOf": 7}, "No reply"),
        ({"contains": {}}, "'contains'"),
        ({"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 2}]}] * 40}, "too many ways"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "'oneOf'.*anyOf"),
        ({"oneOf": [{"$ref": "#"}, {"$ref": "#"}]}, "'oneOf'"),
        ({"anyOf": [{}] * 257}, "at most 256"),
        ({"$ref": "other.json"}, r"'\$ref'"),
        ({"$ref": "#/$defs/missing"}, "not there"),
        ({"$ref": "#"}, "No reply"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "No reply"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "No reply"),
        ({"type": "text"}, "'type'"),
        ({"type": [[]]}, "'type'"),
        ({"minLength": -1}, "'minLength'"),
        ({"exclusiveMinimum": "1"}, "'exclusiveMinimum'"),
        ({"properties": {"a": "string"}}, "not a schema"),
        ({"const": float("nan")}, "not JSON"),
        ({"enum": ["x" * 200_000]}, "bytes"),
        (nested(70), "64 levels"),
        (nested(5000), "64 levels"),
    ],
)
def test_refusals_name_their_cause(schema, message):
    with pytest.raises(MobileLLMError, match=message):
        Schema(schema)
