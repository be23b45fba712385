"""The version of the formats of stored files: jobs, hardware, profiles, calibrations, results and sweeps."""

from collections.abc import Mapping
from typing import Any

from flopcast.errors import InputError, quoted

FORMAT_VERSION = 1
# `$schema` is for editors. Neither key bears on a forecast.
_MARKS = ("format_version", "$schema")


def unversioned(table: Mapping[Any, Any], field: str = "") -> dict[Any, Any]:
    """A stored table without its marks. One with no version is of the first, and one from a later release is refused."""
    plain = {}
    for key, value in table.items():
        mark = str(key).strip().lower().replace("-", "_")
        if mark not in _MARKS:
            plain[key] = value
        elif mark == "format_version" and value is not None:
            check_version(value, f"{field}.{mark}".lstrip("."))
    return plain


def check_version(version: object, field: str) -> None:
    text = quoted(version).strip("' ").removesuffix(".0")
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"{field}: {quoted(version)} is not a whole number from 1; write {FORMAT_VERSION}.")
    if int(text) > FORMAT_VERSION:
        problem = f"the file's format is version {text}, and this release reads up to {FORMAT_VERSION}"
        raise InputError(f"{field}: {problem}; upgrade flopcast.")
