"""The one exception that bad input raises, and the wording that messages share."""

import reprlib
from collections.abc import Iterable

BAD_INPUT = 2  # the exit status
_MOST_NAMES_LISTED = 12
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 120, 2


class InputError(ValueError):
    """Input that flopcast cannot use. The message names the field, the cause and a way out."""


def quoted(value: object) -> str:
    """A user's value, short and free of control characters, to put in a message."""
    try:
        return _SHORT.repr(value)
    except ValueError:  # Python will not write out an integer of thousands of digits
        return "a number too long to show"


def and_joined(items: Iterable[str]) -> str:
    """a, b and c"""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def cannot_launch(software: str, *reasons: str) -> str:
    return f"{software} cannot launch this plan as written: {'; '.join(reasons)}."


def unknown(field: str, what: str, name: object, known: Iterable[object], otherwise: str = "") -> InputError:
    """Refuse a name and offer the nearest known ones."""
    from difflib import get_close_matches

    names = [str(name) for name in known]
    text = str(name).lower()[:100] if isinstance(name, str | int) else ""
    stem = text.split("-")[0] if any(map(str.isdigit, text.split("-")[0])) else text  # "h100" of "h100-80gb"
    containing = [name for name in names if len(stem) > 2 and stem in name]
    cutoff = 0.6 if len(names) <= _MOST_NAMES_LISTED else 0.0
    nearest = get_close_matches(text, names, cutoff=0.6) or get_close_matches(text, names, cutoff=cutoff)
    nearest = list(dict.fromkeys(containing + nearest))[:4]
    advice = f"nearest: {', '.join(nearest)}" if nearest else f"choose from {', '.join(names)}"
    return InputError(f"{field}: unknown {what} {quoted(name)}; {advice}. {otherwise}".rstrip())
