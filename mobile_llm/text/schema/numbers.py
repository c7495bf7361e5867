"""Which beginnings of a JSON number can still end within a schema's bounds."""

import math
import re
from fractions import Fraction
from typing import Any

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
DIGITS = 19  # before the point: enough for any int64
PLACES = 20  # after it: enough to tell a float64 from its neighbours, down to 0.001

WHOLE_PART = rb"-?(?:0|[1-9]\d{0,%d})" % (DIGITS - 1)
INTEGER = re.compile(WHOLE_PART)
DECIMAL = re.compile(WHOLE_PART + rb"(?:\.\d{1,%d})?" % PLACES)
SCIENTIFIC = re.compile(DECIMAL.pattern + rb"(?:[eE][-+]?\d\d?)?")  # two digits cannot overflow a float64


class Range:
    """The numbers from `low` to `high`, both in units of the last decimal place. Bounded ones take no exponent."""

    def __init__(self, schema: dict[str, Any], integer: bool) -> None:
        self.places = 0 if integer else PLACES
        self.bounded = any(key in schema for key in BOUNDS)
        self.syntax = INTEGER if integer else DECIMAL if self.bounded else SCIENTIFIC
        self.high = 10 ** (DIGITS + self.places) - 1
        self.low = -self.high
        for key in BOUNDS:
            if key in schema and key.endswith("inimum"):
                self.low = max(self.low, self.least(schema[key], key != "minimum"))
            elif key in schema:
                self.high = min(self.high, -self.least(-schema[key], key != "maximum"))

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
            return self.low < 0
        low, high = (max(-self.high, 1), -self.low) if text.startswith(b"-") else (self.low, self.high)
        whole, point, fraction = text.lstrip(b"-").partition(b".")
        digits = int(whole + fraction)
        more_digits = 0 if point or whole == b"0" else DIGITS - len(whole)
        units = (10 ** (self.places - len(fraction) + more) for more in range(more_digits + 1))
        return any(max(low, digits * unit) <= min(high, (digits + 1) * unit - 1) for unit in units)

    def settles(self, text: bytes) -> bool:
        """Whether a bounded number is past its point, and in range whatever digits follow."""
        whole, point, fraction = text.lstrip(b"-").partition(b".")
        if not (self.bounded and point):
            return False
        low, high = (-self.high, -self.low) if text.startswith(b"-") else (self.low, self.high)
        digits, unit = int(whole + fraction), 10 ** (self.places - len(fraction))
        return low <= digits * unit and (digits + 1) * unit - 1 <= high

    def holds(self, text: bytes) -> bool:
        if not self.syntax.fullmatch(text):
            return False
        return not self.bounded or self.low <= Fraction(text.decode()) * 10**self.places <= self.high


ANY_DECIMAL = Range({}, integer=False)
ANY_DECIMAL.syntax = DECIMAL
