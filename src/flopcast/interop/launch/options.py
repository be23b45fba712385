"""A tool's options as one flat table, whether they were flags or nested keys, with a record of those that were read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from flopcast.base.bundled import Table, bundled, entry
from flopcast.base.errors import InputError, quoted
from flopcast.base.notes import Notes
from flopcast.interop.launch.shell.values import MARK, UNSET, as_run, is_known, shown
from flopcast.job.schema import Degree
from flopcast.job.validate import checked_value, plain_key

MAX_OPTIONS, MAX_NESTING, MAX_KEY_CHARS = 20_000, 12, 1000
LEAST_ABBREVIATION = 8
FLAG = re.compile(r"--?[A-Za-z][\w.-]*(?==|\Z)", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_YAML_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class Words(list[str]):
    """What follows a flag, up to the next one."""


def flags_of(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The words before the first flag, and the words after each flag. A repeated flag keeps its last value."""
    flags: dict[str, Any] = {}
    leading = current = Words()
    for word in words:
        if flag := FLAG.match(word if is_known(word.partition("=")[0]) else as_run(word)):
            flags.pop(flag[0], None)
            flags[flag[0]] = current = Words(word.split("=", 1)[1:])
        else:
            current.append(word)
    return leading, flags


def flattened(table: Mapping[Any, Any]) -> dict[str, Any]:
    """By dotted key."""
    flat: dict[str, Any] = {}
    waiting = [("", table, 0)]
    for count, (path, value, depth) in enumerate(waiting):
        if count > MAX_OPTIONS or depth > MAX_NESTING:
            raise InputError(f"more than {MAX_OPTIONS:,} keys or {MAX_NESTING} levels; give one launch configuration.")
        if len(path) > MAX_KEY_CHARS:
            raise InputError(f"the key {quoted(path)} is past the limit of {MAX_KEY_CHARS:,} characters; shorten it.")
        if isinstance(value, Mapping):
            waiting += [(f"{path}.{key}" if path else str(key), inner, depth + 1) for key, inner in value.items()]
        else:
            flat[path] = value
    return flat


def as_switch(value: Any) -> Any:
    """Training tools read YAML 1.1, in which `yes`, `on`, `no` and `off` are switches. Other values stay."""
    return _YAML_SWITCHES.get(value.lower(), value) if isinstance(value, str) else value


def key_of(name: str) -> str:
    return plain_key(name.lstrip("-"))


@cache
def facts_of(tool: str) -> Table:
    tables = bundled("interop/launch/options.toml") | bundled("interop/launch/finetuning.toml")
    return entry(tables if tool in tables else tables | bundled("interop/launch/rl.toml"), tool)


class Options:
    """`names` arguments list an option and its other spellings, separated by spaces."""

    def __init__(self, tool: str, values: Mapping[str, Any], notes: Notes) -> None:
        self.tool, self.values, self._notes = tool, values, notes
        self._values = {key_of(name): (name, as_switch(value)) for name, value in values.items()}
        self._seen: set[str] = set()
        self._facts = facts_of(tool)

    def raw(self, names: str) -> tuple[str, Any]:
        """The option as written, and its value or None."""
        keys = [key_of(name) for name in names.split()]
        if self._facts.get("abbreviates"):
            cut = (key[:end] for key in keys for end in range(LEAST_ABBREVIATION, len(key)))
            keys = [*keys, *cut]
        if self._facts.get("flags_for_keys"):
            keys += [key.rpartition(".")[2] for key in keys if key.partition(".")[0].endswith("_config")]
        self._seen.update(keys)
        given = [value for key, value in self._values.items() if key in keys and value[1] is not None]
        return given[-1] if given else (names.split()[0], None)

    def get(self, names: str, annotation: Any, default: Any = None) -> Any:
        name, value = self.raw(names)
        if isinstance(value, Words):
            if not value:
                raise InputError(f"{name}: has no value; add one.")
            value = self._known(name, value[0])
        if value is None or value in ("null", "None"):
            if default is not None:
                self._notes.assume(name, default, f"{self._facts['name']}'s default")
            return default
        return checked_value(str(value) if annotation is str else value, annotation, name)

    def size(self, names: str, default: int | None = None) -> Any:
        return self.get(names, Degree, default)

    def degree(self, names: str) -> int:
        return int(self.size(names) or 1)

    def word(self, names: str, default: str | None = None) -> str:
        return str(self.get(names, str, default) or "").lower()

    def choice(self, names: str, meanings: Mapping[str, Any], default: str | None = None) -> Any:
        if not (word := self.word(names, default)):
            return None
        if word not in meanings:
            raise InputError(f"{self.raw(names)[0]}: {quoted(word)} is not covered; only {', '.join(meanings)} are.")
        return meanings[word]

    def nearest(self, names: str, meanings: Mapping[str, Any]) -> Any:
        """As `choice`, but another value is only listed as not modelled."""
        if (word := self.word(names)) and word not in meanings:
            self.unread(*names.split())
        return meanings.get(word)

    def items(self, names: str) -> list[str]:
        """The items of a list, which flags may separate with spaces or commas."""
        name, value = self.raw(names)
        parts = [] if value is None else value if isinstance(value, list | tuple) else [value]
        texts = (self._known(name, as_run(str(part))) for part in parts if not isinstance(part, list | dict))
        return [item for text in texts for item in re.findall(r"[^\s,\[\]'\"]+", text.lower())]

    def switch(self, names: str, default: bool = False) -> bool:
        negations = " ".join(re.sub(r"([^.]+)$", r"no_\1", key_of(name)) for name in names.split())
        name, value = self.raw(f"{names} {negations}")
        if value is None:
            return default
        is_on = _BOOLEANS.get("".join(value[:1]).lower(), True) if isinstance(value, Words) else value
        is_negated = key_of(name).rpartition(".")[2].startswith("no_")
        return bool(checked_value(is_on, bool, name)) != is_negated

    def has(self, names: str) -> bool:
        return self.raw(names)[1] is not None

    def has_under(self, prefix: str) -> bool:
        return any(key.startswith(prefix) and value is not None for key, (_, value) in self._values.items())

    def pass_over(self, *prefixes: str) -> None:
        """For sections that the run does not use."""
        self._seen.update(key for key in self._values if key.startswith(prefixes))

    def peek(self, name: str) -> Any:
        """A value that still counts as unread."""
        return self._values.get(key_of(name), (name, None))[1]

    def unread(self, *names: str) -> None:
        """For options whose value turns out not to be modelled."""
        self._seen -= set(map(key_of, names))

    def reshaping(self) -> list[str]:
        """Options that change the network in a way that no reader follows."""
        pattern = self._facts.get("reshaping", "$^")
        return [self._values[key][0] for key in self._left() if re.search(pattern, key)]

    def unmodelled(self) -> list[str]:
        """All that was not read, unless it is known to be harmless. So a new option is reported, never dropped."""
        return [_written(*self._values[key]) for key in self._left()]

    def is_harmless(self, name: str) -> bool:
        own = (pattern for key, listed in self._facts.items() if key.startswith("harmless") for pattern in listed)
        patterns = (*bundled("interop/launch/options.toml")["harmless"], *own)
        key = key_of(name)[:200]
        return bool(re.search("|".join(patterns), key)) and not re.search(self._facts.get("never_harmless", "$^"), key)

    def _left(self) -> Iterator[str]:
        for key, (_, value) in self._values.items():
            text = (" ".join(value) or "true") if isinstance(value, Words) else quoted(value).strip("'")
            text = (as_run(text).strip() or "true").lower()
            usual = self._facts.get("usual", {}).get(key.rpartition(".")[2], "false|none|0|0.0|\\[\\]")
            is_usual = value is None or re.fullmatch(usual, text)
            if key not in self._seen and not is_usual and not self.is_harmless(key):
                yield key

    def _known(self, name: str, text: str) -> str:
        if mark := MARK.search(text):
            if not mark[2]:
                raise InputError(f"{name}: its value is a command's output, and scripts are never run; write it out.")
            cause = "the script does not set" if mark[1] == UNSET else "only running the script would show"
            raise InputError(f"{name}: needs ${mark[2]}, which {cause}; give it with --set env.{mark[2]}=VALUE.")
        return text


def _written(name: str, value: Any) -> str:
    if isinstance(value, Words):
        return shown(" ".join([name, *value[:3]]))[:80]
    return f"{name[:80]}={quoted(value).strip(chr(39))[:40]}"
