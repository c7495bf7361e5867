"""Which beginnings of a JSON number can still end within a schema's bounds and multipleOf."""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
DIGITS = 19  # before the point: enough for any int64
PLACES = 20  # after it: enough to tell a float64 from its neighbours, down to 0.001
FLOAT_DIGITS = 15  # significant digits that a float64 always keeps

WHOLE_PART = rb"-?(?:0|[1-9]\d{0,%d})" % (DIGITS - 1)
INTEGER = re.compile(WHOLE_PART)
DECIMAL = re.compile(WHOLE_PART + rb"(?:\.\d{1,%d})?" % PLACES)
SCIENTIFIC = re.compile(DECIMAL.pattern + rb"(?:[eE][-+]?\d\d?)?")  # two digits cannot overflow a float64


def bounds_of(schema: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """(keyword, number). In draft 4, exclusiveMinimum is a boolean that says how to read minimum."""
    for inclusive, exclusive in (BOUNDS[:2], BOUNDS[2:]):
        if inclusive in schema:
            yield exclusive if schema.get(exclusive) is True else inclusive, schema[inclusive]
        if exclusive in schema and not isinstance(schema[exclusive], bool):
            yield exclusive, schema[exclusive]


def divisors_of(schemas: Sequence[dict[str, Any]]) -> list[Fraction]:
    """Each multipleOf, as the decimal that was written: 0.07 is a multiple of 0.01."""
    return [Fraction(repr(schema["multipleOf"])) for schema in schemas if "multipleOf" in schema]


def fits_exactly(value: float, schemas: Sequence[dict[str, Any]]) -> bool:
    tests = dict(zip(BOUNDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))
    within = all(tests[keyword](value, bound) for schema in schemas for keyword, bound in bounds_of(schema))
    return within and all(Fraction(repr(value)) % divisor == 0 for divisor in divisors_of(schemas))


class Range:
    """The multiples of `step` from `low` to `high`, all in units of the last decimal place.

    Only a number with no bounds and no step may have an exponent.
    """

    def __init__(self, schemas: Sequence[dict[str, Any]], integer: bool) -> None:
        bounds, divisors = [bound for schema in schemas for bound in bounds_of(schema)], divisors_of(schemas)
        self.places = 0 if integer else PLACES
        self.bounded = bool(bounds or divisors)
        self.syntax = INTEGER if integer else DECIMAL if self.bounded else SCIENTIFIC
        self.step = math.lcm(*((divisor * 10**self.places).numerator for divisor in divisors))
        self.high = 10 ** (DIGITS + self.places) - 1
        if divisors and not integer:  # with more digits, a reader's float64 would no longer be the multiple
            zeros = len(str(self.step)) - len(str(self.step).rstrip("0"))
            self.high = min(self.high, 10 ** (FLOAT_DIGITS + zeros) - 1)
        self.low = -self.high
        for keyword, bound in bounds:
            if keyword in BOUNDS[:2]:
                self.low = max(self.low, self.least(bound, keyword != "minimum"))
            else:
                self.high = min(self.high, -self.least(-bound, keyword != "maximum"))

    def is_empty(self) -> bool:
        return not self.has_multiple(self.low, self.high)

    def has_multiple(self, low: int, high: int) -> bool:
        return high - high % self.step >= low

    def least(self, bound: float, exclusive: bool) -> int:
        """The first value past a lower bound, whether its reader keeps it exact or rounds it to a float64."""
        bound = max(-(10**20), min(bound, 10**20))
        if not self.places:
            return math.floor(bound) + 1 if exclusive else math.ceil(bound)
        nearest = float(bound)
        if nearest < bound or (exclusive and nearest == bound):
            nearest = math.nextafter(nearest, math.inf)
        value = Fraction(repr(nearest))  # rounding is monotonic, so no larger decimal is read as a smaller float
        if abs(nearest) >= 2**53:  # written with no point, such a number is compared exactly
            value = max(value, Fraction(nearest))
        return math.ceil(value * 10**self.places)

    def extend(self, text: bytes, byte: int) -> bytes | None:
        """`text` and one more byte, or None if no number in range begins so."""
        if not self.bounded and byte in b"0123456789" and (text.lstrip(b"-") or byte != ord("0")):
            byte = ord("1")  # only the count of digits matters, so such numbers share their states
        text += bytes([byte])
        if not (self.syntax.fullmatch(text) or self.syntax.fullmatch(text + b"0")):
            return None
        return text if not self.bounded or self.reaches(text) else None

    def reaches(self, text: bytes) -> bool:
        if text == b"-":
            return self.has_multiple(self.low, min(self.high, -1))
        low, high = (max(-self.high, 1), -self.low) if text.startswith(b"-") else (self.low, self.high)
        whole, point, fraction = text.lstrip(b"-").partition(b".")
        digits = int(whole + fraction)
        more_digits = 0 if point or whole == b"0" else DIGITS - len(whole)
        units = (10 ** (self.places - len(fraction) + more) for more in range(more_digits + 1))
        return any(self.has_multiple(max(low, digits * unit), min(high, (digits + 1) * unit - 1)) for unit in units)

    def settles(self, text: bytes) -> bool:
        """Whether a bounded number is past its point, and in range whatever digits follow."""
        whole, point, fraction = text.lstrip(b"-").partition(b".")
        if not (self.bounded and point) or self.step > 1:
            return False
        low, high = (-self.high, -self.low) if text.startswith(b"-") else (self.low, self.high)
        digits, unit = int(whole + fraction), 10 ** (self.places - len(fraction))
        return low <= digits * unit and (digits + 1) * unit - 1 <= high

    def holds(self, text: bytes) -> bool:
        if not self.syntax.fullmatch(text):
            return False
        if not self.bounded:
            return True
        whole, _, fraction = text.partition(b".")
        units = int(whole + fraction) * 10 ** (self.places - len(fraction))
        return self.low <= units <= self.high and units % self.step == 0


ANY_DECIMAL = Range([], integer=False)
ANY_DECIMAL.syntax = DECIMAL
