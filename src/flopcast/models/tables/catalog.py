"""Finds a model type's table in one of the files here."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from flopcast.base.bundled import LazyTables, Table, lazily_bundled


def tables_in(file: str) -> LazyTables:
    return lazily_bundled(f"models/tables/{file}.toml")


def model_types() -> list[str]:
    """A table whose name starts with an underscore is only a piece of others."""
    return sorted(name for name in {*tables_in("types"), *tables_in("written")} if not name.startswith("_"))


@cache
def table_of(name: str, file: str | None = None) -> Table:
    """By dotted path, completed from the table that it is `like`. It is empty for a type that has none."""
    usual_file = "written" if not file and name in tables_in("written") else "types"
    own = dict(dotted(tables_in(file or usual_file).get(name, {})))
    base, dropped = table_of(own.pop("like"), file) if "like" in own else {}, own.pop("without", ())
    return {path: value for path, value in base.items() if not any(is_under(path, each) for each in dropped)} | own


def dotted(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        yield from dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def section(table: Table, name: str) -> Table:
    return {path[len(name) + 1 :]: value for path, value in table.items() if path.startswith(f"{name}.")}


def is_under(path: str, parent: str) -> bool:
    return f"{path}.".startswith(f"{parent}.")
