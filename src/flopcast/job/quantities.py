"""Numbers as people type them: 8k, 4M, 15T, 8,192, 8 192, 8.192e3, 2,5 and 30ms."""

import re

_NUMBER = re.compile(
    r"(?P<digits>[+-]?(?:[1-9]\d{0,2}(?P<gap>[, '])\d{3}(?:(?P=gap)\d{3})*|\d+(?:_\d+)*|(?=\.\d))"
    r"(?P<fraction>[.,]\d*)?(?:e[+-]?\d+)?)\s*(?P<suffix>[a-z]*)",
    re.ASCII,
)
_TYPOGRAPHY = str.maketrans("\u2019\xa0\u202f\u2009\u2212\xb5\u03bc", "'   -uu")
BINARY = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
BYTES = BINARY | {"kib": 2**10, "mib": 2**20, "gib": 2**30}
DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
SECONDS = {"": 1, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}
PLAIN = {"": 1}


def parse_quantity(text: str, suffixes: dict[str, int] | dict[str, float]) -> float | None:
    """The number that `text` spells, or None. A comma before exactly three digits groups them, as in 8,192."""
    match = _NUMBER.fullmatch(text.translate(_TYPOGRAPHY).strip().lower())
    if match is None or match["suffix"] not in suffixes:
        return None
    digits, has_decimal_comma = match["digits"], (match["fraction"] or "").startswith(",")
    if has_decimal_comma and (match["gap"] == "," or len(match["fraction"]) == 1 or _is_misgrouped(digits)):
        return None
    number = float(digits.replace(match["gap"] or "_", "").replace(",", ".")) * suffixes[match["suffix"]]
    return float(f"{number:.15g}")  # 1.1T is whole, although 1.1 is not exact in binary


def _is_misgrouped(digits: str) -> bool:
    """1048,576 and 1,00 are as likely slips in grouping as fractions."""
    return bool(re.fullmatch(r"[1-9]\d*,(\d{3}|0+)", digits))
