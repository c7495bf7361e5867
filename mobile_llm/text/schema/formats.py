"""The values of `format` that JSON Schema defines, as patterns for the spellings that every reader takes."""

import math

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[-+]{_CLOCK})"
_COUNT = r"\d{1,6}"
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(fewest: int, most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}" if most else ""


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))])
_LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,31}"  # at most 63 characters; with no "--", it is never bad Punycode
_LAST_LABEL = "[a-zA-Z](?:-?[a-zA-Z0-9]){0,31}"  # URL parsers read a host that ends in a number as an address
_HOST = rf"(?:{_LABEL}\.)*{_LAST_LABEL}"
_RESERVED = r"(?!.*\.(?:arpa|invalid|local|localhost|onion|test)$)"  # domains that take no mail
_EMAIL = rf"{_RESERVED}[\w+'-](?:\.?[\w+'-]){{0,31}}@(?:{_LABEL}\.)+[a-z]{{2,18}}"

_ESCAPED = f"%{_HEX}{_HEX}"
_PATH_CHARACTER = rf"(?:[\w.~!$&'()*+,;=:@-]|{_ESCAPED})"
_QUERY = rf"(?:\?(?:{_PATH_CHARACTER}|[/?])*)?(?:#(?:{_PATH_CHARACTER}|[/?])*)?"
_PATH = f"(?:/{_PATH_CHARACTER}*)*"
_PORT = r"(?::(?:[1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_AFTER_SCHEME = f"://(?:{_HOST}|{_IPV4}){_PORT}{_PATH}{_QUERY}"
_OPAQUE = f"(?:mailto|urn|tel|sms|geo|data):{_PATH_CHARACTER}+{_PATH}{_QUERY}"
_URI = f"(?!file://[^/])(?:[a-z][a-z0-9+]{{0,19}}{_AFTER_SCHEME}|file:///{_PATH_CHARACTER}+{_PATH}|{_OPAQUE})"
_RELATIVE = rf"(?:[\w.~-]+{_PATH}|/(?:{_PATH_CHARACTER}+{_PATH})?)?{_QUERY}"
_REFERENCE = f"https?{_AFTER_SCHEME}|{_OPAQUE}|{_RELATIVE}"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_REGEX_ATOM = r"(?:[\w ,:;@/=<>!#%&~'\".-]|\\[dDwWsS.*+?()\[\]{}|^$/\\]|\[\^?(?:a-z|A-Z|0-9|\\[dws]|[\w .,@+])+-?\])"
_REGEX_REPEAT = r"(?:[*+?]|\{\d{1,3},?\})?"
_REGEX_RUN = rf"(?:{_REGEX_ATOM}{_REGEX_REPEAT}|\|)*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)",
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    **dict.fromkeys(["hostname", "idn-hostname"], _HOST),
    "ipv4": _IPV4,
    "ipv6": f"(?:{_IPV6})",
    **dict.fromkeys(["uri", "iri", "url"], _URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], f"(?:{_REFERENCE})"),
    "uri-template": rf"(?:[\w.~!$&()*+,;=:@/?#-]|{_ESCAPED}|\{{[+#./;?&]?\w+(?:,\w+)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]{{1,9}})(?:#|{_POINTER})",
    "regex": rf"\^?(?:{_REGEX_RUN}|\({_REGEX_RUN}\){_REGEX_REPEAT})*\$?",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},  # these are pydantic's
}
_LONGEST = {"email": 254, "idn-email": 254, "hostname": 253, "idn-hostname": 253}
_HTTP_URL_LENGTH = 2083  # the maxLength that is the only sign of pydantic's HttpUrl, which takes no other scheme


def format_rule(name: str, max_length: float | None) -> tuple[str, float] | None:
    """A format's pattern and greatest length. None for a format that is not defined, and so is an annotation."""
    if name == "uri" and max_length == _HTTP_URL_LENGTH:
        return f"^https?{_AFTER_SCHEME}$", math.inf
    return (f"^{_FORMATS[name]}$", _LONGEST.get(name, math.inf)) if name in _FORMATS else None
