"""Hydra and OmegaConf: overrides on a command line, files that inherit from others, and `${...}` interpolation."""

import math
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from flopcast.base.errors import InputError, quoted
from flopcast.interop.launch.options import Words, flattened
from flopcast.interop.launch.shell.values import as_run, is_known, shown

MAX_FILES, MAX_HOPS, MAX_CHARS = 32, 16, 1000
_OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w.@/-]*)(?:=(.*))?", re.ASCII | re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None, "": None}
_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
_RESOLVERS: dict[str, Callable[[list[int]], int]] = {"add": sum, "mul": math.prod, "max": max}  # NeMo-RL's


def overrides_of(arguments: Sequence[str]) -> dict[str, Any]:
    """By dotted key. A value that only running the script would show stays a word, which is an error if read."""
    values: dict[str, Any] = {}
    for word in arguments:
        key, equals, text = word.partition("=")
        if (found := _OVERRIDE.fullmatch(as_run(key).strip())) and (equals or found[1] == "~"):
            text = text.strip().strip("'\"")
            values[found[2]] = None if found[1] == "~" else _typed(text)
    return values


def _typed(text: str) -> Any:
    if not is_known(text):
        return Words([text])
    return int(text) if re.fullmatch(r"-?\d{1,15}", text, re.ASCII) else _CONSTANTS.get(text.lower(), text)


def inherited(table: Mapping[Any, Any], path: str, parent_at: Callable[[str], Mapping[Any, Any]]) -> dict[str, Any]:
    """The file's keys, on top of those of the files that its `defaults` name from its own folder."""
    paths: list[str] = []

    def merged(own: Mapping[Any, Any], path: str, heirs: tuple[str, ...]) -> dict[str, Any]:
        paths.append(path)
        if path in heirs:
            raise InputError(f"defaults: {quoted(shown(path))} inherits from itself; remove it from its `defaults`.")
        if len(paths) > MAX_FILES:
            raise InputError(f"defaults: past the limit of {MAX_FILES} files; give one file with all the settings.")
        keys: dict[str, Any] = {}
        for name in parents_of(own):
            parent = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            keys = _under(keys, merged(parent_at(parent), parent, (*heirs, path)))
        return _under(keys, flattened({key: value for key, value in own.items() if key != "defaults"}))

    return merged(table, path, ())


def parents_of(table: Mapping[Any, Any]) -> list[str]:
    """Without the choices of config groups, which are tables."""
    names = table.get("defaults")
    return [name for name in (names if isinstance(names, list) else [names]) if isinstance(name, str)]


def _under(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A null, or NeMo-RL's `_override_`, drops all that a section inherits."""
    dropped = {f"{key}." for key, value in own.items() if value is None}
    dropped |= {key.removesuffix("_override_") for key in own if key.endswith("._override_") and own[key]}
    kept = {key: value for key, value in base.items() if dropped.isdisjoint(_sections_of(key))}
    return kept | {key: value for key, value in own.items() if not key.endswith("._override_")}


def _sections_of(key: str) -> Iterator[str]:
    """`a.` and `a.b.` for `a.b.c`."""
    return accumulate(f"{name}." for name in key.split(".")[:-1])


def interpolated(keys: Mapping[str, Any], root: str = "") -> dict[str, Any]:
    """What cannot be resolved stays text, and is an error only if read. References may start with `root`."""
    resolved: dict[str, Any] = {}

    def value_of(key: str, hops: int) -> Any:
        if key not in resolved and hops:
            resolved[key] = keys[key]  # which is what a cycle finds
            with suppress(KeyError, ValueError):
                resolved[key] = expanded(keys[key], key, hops - 1)
        return resolved[key]

    def expanded(value: Any, key: str, hops: int) -> Any:
        while isinstance(value, str) and (found := _INNERMOST.search(value)):
            inner = evaluated(found[1].strip(), key, hops)
            if isinstance(inner, list) and found[0] == value:
                return inner
            if isinstance(inner, list) or len(value) + len(text := str(inner)) > MAX_CHARS or "$" in text:
                raise ValueError(key)
            value = inner if found[0] == value else value[: found.start()] + text + value[found.end() :]
        return value

    def evaluated(text: str, key: str, hops: int) -> Any:
        resolver, _, listed = text.partition(":")
        first, *others = (argument.strip(" '\"") for argument in (listed or text).split(","))
        if resolver in _RESOLVERS:
            return _RESOLVERS[resolver]([int(number) for number in (first, *others)])
        name = first.lstrip(".")
        levels = len(first) - len(name)
        target = ".".join([*key.split(".")[:-levels], name]) if levels else name.removeprefix(root)
        if others and (resolver == "oc.env" or (resolver == "oc.select" and target not in keys)):
            return others[0]
        return value_of(target, hops)

    return {key: value_of(key, MAX_HOPS) for key in keys}
