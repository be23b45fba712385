"""Writes types.toml, with each table as its differences from the most similar one."""

import json
import re
from typing import Any

from flopcast.base.bundled import ROOT, Table
from flopcast.models.tables.catalog import is_under, section
from flopcast.models.tables.expressions import names_in

ROOT_TYPE, LONGEST_CHAIN, LINE = "llama", 4, 120
ABOUT_KEYS = ("defaults.", "derived.", "let.", "kinds.", "aliases.", "only.")  # the other paths are the model's fields
_FIRST = ("like", "without", "width", "layers", "parts")


def used_names(table: Table) -> set[str]:
    """The keys that the table's fields read, directly or through a derived default."""
    fields = (
        each for path, each in table.items() if isinstance(each, str) and not path.startswith((*ABOUT_KEYS, "text."))
    )
    names, found = set(), {name for each in (*fields, *table.get("needs", ())) for name in names_in(each)}
    while found - names:
        names |= found
        found = {
            name for each in found for name in names_in(table.get(f"derived.{each}") or table.get(f"let.{each}") or "")
        }
    return names - {"i", "layers"}


def pruned(table: Table) -> Table:
    """Without what it says of keys that it never reads."""
    names = used_names(table) | section(table, "only").keys()
    return {path: each for path, each in table.items() if not _is_idle(path, each, names)}


def _is_idle(path: str, value: Any, names: set[str]) -> bool:
    is_read = path.partition(".")[2] in names or path.startswith("only.") or isinstance(value, list)
    return path.startswith(ABOUT_KEYS) and not is_read


def write(tables: dict[str, Table], file: str, header: str) -> None:
    """The tables join a tree in order of their distance from it, as in Prim's algorithm."""
    names = {name: used_names(table) | section(table, "only").keys() for name, table in tables.items()}
    best = {name: dict(table) for name, table in sorted(tables.items())}
    written, whole, depth = {}, {}, {}
    while best:
        name = ROOT_TYPE if ROOT_TYPE in best else min(best, key=lambda each: _cost(best[each]))
        own = written[name] = best.pop(name)
        base = whole.get(own.get("like"), {})
        kept = {
            path: each
            for path, each in base.items()
            if not any(is_under(path, stem) for stem in own.get("without", ()))
        }
        whole[name], depth[name] = kept | tables[name], depth.get(own.get("like"), 0) + 1
        for other in best if depth[name] < LONGEST_CHAIN else ():
            if sum(whole[name].get(path) != each for path, each in tables[other].items()) < _cost(best[other]):
                best[other] = min(best[other], _difference(tables[other], names[other], name, whole[name]), key=_cost)
    text = "".join(
        f"\n[{_key(name, '.')}]\n{_lines(written[name])}"
        for name in sorted(written, key=lambda each: (each != ROOT_TYPE, each))
    )
    (ROOT / f"models/tables/{file}.toml").write_text(header + text, encoding="utf-8")


def _difference(table: Table, names: set[str], like: str, base: Table) -> Table:
    stems = {".".join(path.split(".")[:end]) for path in table for end in range(1, path.count(".") + 2)}
    without: dict[str, None] = {}
    for path in (path for path, each in base.items() if path not in table and not _is_idle(path, each, names)):
        prefixes = (".".join(path.split(".")[:end]) for end in range(1, path.count(".") + 2))
        without[next(each for each in prefixes if each not in stems)] = None
    changed = {path: each for path, each in table.items() if repr(base.get(path)) != repr(each)}
    return {"like": like} | ({"without": list(without)} if without else {}) | changed


def _cost(table: Table) -> int:
    return len(table) + 2 * len(table.get("without", ()))


def _lines(table: Table) -> str:
    """The entries of a group share a line where they fit on one."""
    groups: dict[str, Table] = {}
    for path in sorted(
        table, key=lambda path: (*_FIRST, path).index(path) if path in _FIRST else 9 + path.startswith(ABOUT_KEYS)
    ):
        top, _, rest = path.partition(".")
        groups.setdefault(top, {})[rest] = table[path]
    lines = []
    for top, entries in groups.items():
        pairs = [f"{_key(path, '')} = {json.dumps(value)}" for path, value in entries.items()]
        together = f"{top} = {{ {', '.join(pairs)} }}"
        if "" in entries:
            lines.append(f"{top} = {json.dumps(entries[''])}")
        else:
            is_shared = len(pairs) > 1 and (len(together) <= LINE or top == "defaults")
            lines += [together] if is_shared else [f"{top}.{pair}" for pair in pairs]
    return "".join(f"{line}\n" for line in lines)


def _key(name: str, also: str) -> str:
    return f'"{name}"' if also and re.search(r"\.", name) else name
