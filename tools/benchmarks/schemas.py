"""How much of JSONSchemaBench is accepted, and whether random replies under each accepted schema validate.

Give it folders of github.com/guidance-ai/jsonschemabench, such as data/Glaiveai2K and data/Github_easy.
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Any

import jsonschema

from mobile_llm.errors import MobileLLMError
from mobile_llm.text.schema import Constraint, Schema, Vocabulary

TOKENS = [bytes([byte]) for byte in range(256)]
# A walk is more likely to take the bytes that close a value, so that it ends.
WEIGHTS = [40 if text in b'"}],' else 6 if text in b"@.:/" else 1 if 32 <= text[0] < 127 else 0.05 for text in TOKENS]
LONGEST_REPLY = 3000
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER  # install jsonschema[format-nongpl] for all of them


def random_reply(schema: Schema, vocabulary: Vocabulary, rng: random.Random) -> bytes | None:
    """None if it grows too long. A dead end raises."""
    constraint, text = Constraint(schema, vocabulary), b""
    while len(text) < LONGEST_REPLY:
        if constraint.finished or (constraint.complete and rng.random() < 0.3):
            return text
        token = next(filter(constraint.allows, rng.choices(range(256), WEIGHTS, k=12)), None)
        if token is None:
            allowed = sorted(constraint.state.next_bytes)
            rng.shuffle(allowed)
            if (token := next(filter(constraint.allows, allowed), None)) is None:
                if constraint.complete:
                    return text
                raise MobileLLMError(f"a dead end after {text!r}")
        constraint.advance(token)
        text += TOKENS[token]
    return None


def multiple_of(validator: Any, divisor: float, value: Any, schema: Any) -> Any:
    """jsonschema divides floats, and so finds that 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Decimal(repr(value)) % Decimal(repr(divisor)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {divisor}")


def measure(folder: Path, replies: int) -> None:
    counts: Counter[str] = Counter()
    refusals: Counter[str] = Counter()
    seconds = []
    for path in sorted(folder.glob("*.json")):
        source, began = json.loads(path.read_text()), time.process_time()
        try:
            schema = Schema(source)
        except MobileLLMError as error:
            refusals[re.sub(r"^In the schema at '.*?', ", "", str(error))[:60]] += 1
            continue
        finally:
            seconds.append(time.process_time() - began)
        kind = jsonschema.validators.extend(jsonschema.validators.validator_for(source), {"multipleOf": multiple_of})
        validator, vocabulary = kind(source, format_checker=FORMATS), Vocabulary(TOKENS)
        for seed in range(replies):
            try:
                text = random_reply(schema, vocabulary, random.Random(f"{path.name} {seed}"))
                if text is not None:
                    validator.validate(json.loads(text))
                counts["valid" if text else "too long"] += 1
            except (MobileLLMError, jsonschema.ValidationError) as error:
                counts["FAILED"] += 1
                print(path.name, str(error).splitlines()[0][-200:])
    accepted, total = len(seconds) - refusals.total(), len(seconds)
    print(f"{folder.name}: {accepted} of {total} accepted ({accepted / total:.1%}); replies: {dict(counts)}")
    print(f"  compiling: median {1000 * sorted(seconds)[total // 2]:.1f} ms, longest {1000 * max(seconds):.0f} ms")
    for reason, count in refusals.most_common(12):
        print(f"  {count:4} {reason}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--replies", type=int, default=2, help="random replies for each schema")
    arguments = parser.parse_args()
    for each in arguments.folders:
        measure(each, arguments.replies)
