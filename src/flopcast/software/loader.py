"""From `software` to a training stack, a serving engine or a kernel library.

A built-in profile is a table that takes the keys it lacks from the one that `like` names. An older release is such a
table too, an overlay named `NAME@RELEASE`, whose `releases` are the first and the last that it describes. So is a fork.
A user's profile is a file or a table that takes the keys it lacks from its `base`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from flopcast.base.bundled import Table, derived, entry, merged
from flopcast.base.errors import InputError, quoted, unknown
from flopcast.io.files import existing_path, read_mapping
from flopcast.job.calibration import adjusted
from flopcast.job.migration import migrated_profile
from flopcast.job.validate import checked, checked_value, with_plain_keys
from flopcast.job.versions import unversioned

T = TypeVar("T", bound=msgspec.Struct)
Source = str | Mapping[str, Any]

_SHARED = "common"  # no profile, but what all of a kind start from
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_MOST_BASES, _LARGEST, _LONGEST_S = 8, 1e12, 0.1
_BRIEF = re.compile(r"(?<!software\.switch)(?<!software\.update)_s$")  # those two of an RL framework take longer
_NEVER_ZERO = re.compile(r"(?<!\.costs\.scores)_ratio$|dp_nics_per_domain$")


class Facts(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


@dataclass(frozen=True, eq=False)
class Profiles(Generic[T]):
    """One kind of software."""

    home: str  # the start of its constants' names in a calibration
    what: str  # for messages
    record: type[T]
    tables: Callable[[], Table]
    vetted: Callable[[T], T] = lambda profile: profile  # refuses a user's profile whose facts do not fit together
    kept_evidence: tuple[str, ...] = ()  # the keys of `evidence` that still hold when a profile is changed
    way_out: Callable[[str], str] = lambda name: ""  # for the name of a tool that has no profile of its own

    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self.names_with_overlays() if "@" not in name)

    def names_with_overlays(self) -> tuple[str, ...]:
        return tuple(name for name in self.tables() if name != _SHARED)

    def resolve(self, source: Source) -> tuple[T, str | Table]:
        """The profile, and a `software` field that gives it again without any file."""
        own = self.own_facts({"base": source} if isinstance(source, str) else source)
        base = own.pop("base", None)
        if base and not own:
            return self.built_in(base), base
        table = _table(self, self._key(base)) if base else self.tables().get(_SHARED, {})
        own = {"name": f"{table['name']} (changed)" if base else f"custom {self.what.split()[-1]}"} | own
        own["name"] = checked_value(own["name"], str, "software.name")
        if not own.keys() <= {"name", "description", "launch"}:  # the measured runs say nothing about another speed
            kept = {key: each for key, each in table.get("evidence", {}).items() if key in self.kept_evidence}
            table = table | {"evidence": kept}
        profile = checked(adjusted(f"{self.home}.{own['name']}", merged(table, own)), self.record, "software")
        _check_ranges(profile := self.vetted(profile))
        return profile, own | ({"base": base} if base else {})

    def built_in(self, name: str) -> T:
        """All releases of a tool have its bare name, and so share a calibration."""
        table = _table(self, key := self._key(name))
        calibrated = adjusted(f"{self.home}.{table['name']}", table)
        return _record(self, key) if calibrated is table else msgspec.convert(calibrated, self.record)

    def own_facts(self, source: Mapping[str, Any], folder: Path | None = None, depth: int = 0) -> Table:
        """The user's facts, with a `base` that is a file merged in, so that `base` ends as a built-in name."""
        own = migrated_profile(with_plain_keys(unversioned(source, "software"), "software"))
        if own.get("base") is None:
            return own
        base = checked_value(own["base"], str, "software.base")
        is_file_name = Path(base).suffix.lower() in _FILE_SUFFIXES
        name, at, release = re.sub("(tensorrt|trt)-llm", "trtllm", base.lower().replace("_", "-")).partition("@")
        if name in self.names() and not is_file_name:
            return own | {"base": self.at_release(name, release, "software") if at else name}
        if (path := existing_path(base, folder)) is None:
            if is_file_name:
                raise InputError(f"software: there is no file {quoted(base)}; check the path.")
            if way_out := self.way_out(name):
                raise InputError(f"software: {name} has no profile of its own; {way_out}.")
            raise unknown("software", self.what, base, self.names(), "A profile of your own also works.")
        if depth > _MOST_BASES:
            raise InputError(f"software.base: {quoted(base)} is its own base; end the chain at a built-in name.")
        below = {"name": path.stem} | self.own_facts(read_mapping(str(path)), path.parent, depth + 1)
        return merged(below, {key: each for key, each in own.items() if key != "base"})

    def releases(self, name: str) -> dict[str, list[str]]:
        """The first and the last release that each of a tool's tables describes, oldest first."""
        found = [
            (key, table["releases"])
            for key, table in self.tables().items()
            if key.partition("@")[0] == name and "releases" in table
        ]
        return dict(sorted(found, key=lambda each: _version(each[1][0])))

    def at_release(self, name: str, release: str, field: str) -> str:
        """The plain spelling of a release that is covered. A year names a profile with fits of its own."""
        years = [each.removeprefix(f"{name}-") for each in self.names() if re.fullmatch(rf"{name}-\d+", each)]
        if release in years:
            return f"{name}-{release}"
        if f"{name}@{release}" in self.tables():
            return f"{name}@{release}"
        spans, version = self.releases(name).values(), _version(release)
        if any(_version(span[0]) <= version <= _version(span[-1]) for span in spans):
            return f"{name}@{version[0]}.{version[1]}"
        known = ", ".join([*years, *map(" to ".join, spans)])
        way_out = f"use {known}, or name none" if known else "name no release"
        raise InputError(f"{field}: {name} has no profile of release {quoted(release)}; {way_out}.")

    def nearest(self, name: str, release: str) -> str:
        """The table that describes a release, or else the oldest or the newest."""
        spans = self.releases(name).items()
        return next((key for key, span in spans if _version(release) <= _version(span[-1])), name)

    def _key(self, name: str) -> str:
        bare, at, release = name.partition("@")
        return self.nearest(bare, release) if at and name not in self.tables() else name


@derived
def _table(profiles: Profiles[Any], key: str) -> Table:
    facts = {name: each for name, each in entry(profiles.tables(), key).items() if name not in ("releases", "when")}
    return facts | {"name": key.partition("@")[0]}


@derived
def _record(profiles: Profiles[T], key: str) -> T:
    return msgspec.convert(_table(profiles, key), profiles.record)


def _version(release: str) -> tuple[int, ...]:
    """The major and the minor number, as (0, 19) of v0.19.1; empty for any other text."""
    found = re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(\.\d+\S*)?", release)
    return (int(found[1]), int(found[2])) if found else ()


def _check_ranges(profile: msgspec.Struct) -> None:
    for field, number in _numbers(msgspec.to_builtins(profile), "software"):
        least = 0.01 if _NEVER_ZERO.search(field) else 0
        most = 1 if ".overlap." in field else _LARGEST
        if _BRIEF.search(field):
            most = _LONGEST_S
        if not least <= number <= most:
            raise InputError(f"{field}: {number:g} is not a number from {least:g} to {most:g}.")


def _numbers(value: Any, field: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(inner, f"{field}.{key}")
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _numbers(inner, field)
    elif isinstance(value, int | float):
        yield field, value
