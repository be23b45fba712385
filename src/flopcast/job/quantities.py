"""Numbers as people type them: 8k, 4M, 15T, 8,192, 8.192e3."""

import re

_NUMBER = re.compile(
    r"(?P<digits>[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*|(?=\.\d))(?:\.\d*)?(?:e[+-]?\d+)?)"
    r"\s*(?P<suffix>[a-z]?)",
    re.ASCII,
)
BINARY = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
PLAIN = {"": 1}


def parse_quantity(text: str, suffixes: dict[str, int]) -> float | None:
    """The number that `text` spells, or None."""
    match = _NUMBER.fullmatch(text.strip().lower())
    if match is None or match["suffix"] not in suffixes:
        return None
    number = float(match["digits"].replace(",", "")) * suffixes[match["suffix"]]
    return float(f"{number:.15g}")  # 1.1T is whole, although 1.1 is not exact in binary
