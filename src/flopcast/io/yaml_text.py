"""YAML 1.2, as yamlcore reads it with libyaml, within the limits on size and nesting."""

import re
from typing import Any

import yaml
from yaml.composer import Composer, ComposerError
from yaml.constructor import ConstructorError
from yamlcore import CCoreLoader

from flopcast.base.errors import InputError, quoted
from flopcast.io.limits import MAX_NESTING, MAX_YAML_VALUES, TOO_DEEP, YAML_VALUE_CHARS


def yaml_documents(text: str, name: str) -> list[Any]:
    try:
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except (yaml.YAMLError, UnicodeError) as error:
        if mark := getattr(error, "problem_mark", None):
            raise InputError(f"{name}: not valid YAML at line {mark.line + 1}: {_problem(error, text)}.") from None
        raise InputError(f"{name}: not valid YAML: it holds a control character; save it as plain text.") from None
    except RecursionError:
        raise InputError(f"{name}: {TOO_DEEP}.") from None
    except (ValueError, LookupError):
        raise InputError(f"{name}: a number has thousands of digits, or a !! tag is wrong; correct it.") from None


def _problem(error: Any, text: str) -> str:
    line = "".join(text.split("\n")[error.problem_mark.line :][:1])
    if isinstance(error, ComposerError):
        return str(error.problem)
    if isinstance(error, ConstructorError):
        way_out = "keep one" if "duplicate" in str(error.problem) else "write a plain key or value, or quote it"
        return f"{error.problem!s:.100} in {quoted(line.strip())}; {way_out}"
    if "\t" in line[: len(line) - len(line.lstrip())]:
        return "the line is indented with a tab; use spaces"
    if re.search("flow|quoted", error.context or ""):
        return f"{error.problem}; check the bracket or quote that opens on line {error.context_mark.line + 1}"
    return f"{error.problem}; check the indentation and the colons there and on the line above"


class _Loader(Composer, CCoreLoader):  # type: ignore[misc]
    """Python's composer replaces the C one, which has no limits: deep nesting would overflow its stack."""

    def __init__(self, text: str) -> None:
        CCoreLoader.__init__(self, text)
        Composer.__init__(self)
        self._values = self._depth = 0
        self._anchored: dict[str | None, tuple[Any, int]] = {}  # each anchor's node, and the values in it

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        if self._depth > MAX_NESTING:
            raise _refusal(event, TOO_DEEP)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.clear()  # YAML 1.2 lets an anchor's name be used again, and PyYAML does not
            self._values += 1 + len(getattr(event, "value", "")) // YAML_VALUE_CHARS
            self._depth += 1
            node = super().compose_node(parent, index)
            self._anchored[event.anchor], self._depth = (node, self._values - before), self._depth - 1
        elif event.anchor in self._anchored:
            node, values = self._anchored[self.get_event().anchor]
            self._values += values
        else:
            raise _refusal(event, f"the alias {quoted(event.anchor)} has no whole anchor above it; add one")
        if self._values > MAX_YAML_VALUES:
            raise _refusal(event, f"past the limit of {MAX_YAML_VALUES:,} values, aliases included; use JSON Lines")
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """`<<: *base` fills the keys that a table leaves out. Of several bases, the first wins."""
        if isinstance(node, yaml.MappingNode):
            node.value = _with_grouped_digits(node.value)
        table = super().construct_mapping(node, deep=True)
        bases = table.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise _refusal(node, f"<< takes keys and values, not {quoted(base)}; point it at a table")
            table = base | table
        return table


# YAML 1.1 wrote `1_000` and `1_000.5`, and training configs still do.
for _tag, _ending in {"int": "", "float": r"(\.[0-9]*)?([eE][-+]?[0-9]+)?"}.items():
    _pattern = re.compile(rf"[-+]?[0-9]+(_[0-9]+)+{_ending}$")
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", _pattern, "-+0123456789")


def _with_grouped_digits(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """In braces, YAML reads `seq_len: 8,192` as 8, and then a key 192 with no value. This joins the two again."""
    joined: list[tuple[Any, Any]] = []
    for key, value in pairs:
        name, last = joined[-1] if joined else (key, key)
        follows = (key.start_mark.line, key.start_mark.column) == (last.end_mark.line, last.end_mark.column + 1)
        is_plain = follows and all(node.id == "scalar" and not node.style for node in (last, key, value))
        if is_plain and not value.value and last.value[-1:].isdecimal() and key.value[:1].isdecimal():
            text = f"{last.value},{key.value}"
            joined[-1] = name, yaml.ScalarNode("tag:yaml.org,2002:str", text, last.start_mark, key.end_mark)
        else:
            joined.append((key, value))
    return joined


def _refusal(where: Any, problem: str) -> ComposerError:
    return ComposerError(problem=problem, problem_mark=where.start_mark)
