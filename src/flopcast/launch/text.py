"""The text of the files that are written."""

import io
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

Settings = dict[str, Any]  # by flag or dotted key; True is a flag without a value


def yaml_text(table: Mapping[str, Any]) -> str:
    from ruamel.yaml import YAML

    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = False, 4096
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(dict(table), text)
    # YAML 1.1, which the tools' parsers follow, takes 1e-08 for text.
    return re.sub(r"(?m)(?<=: )(\d)(e[-+]\d+)$", r"\1.0\2", text.getvalue()).rstrip("\n")


def nested(settings: Settings) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in settings.items():
        *path, last = key.split(".")
        inner = table
        for name in path:
            inner = inner.setdefault(name, {})
        inner[last] = value
    return table


def command_text(start: str, settings: Settings) -> str:
    """A flag to a line, with every value quoted for the shell."""
    lines = [" ".join([flag, *map(shlex.quote, _words(value))]) for flag, value in settings.items()]
    return " \\\n    ".join([start, *lines])


def _words(value: Any) -> Sequence[str]:
    return [] if value is True else [str(each) for each in value] if isinstance(value, list) else [str(value)]


def comment(text: str) -> str:
    """One line, whatever a user's name for a model holds."""
    return "# " + re.sub(r"[^\w .,:;()/=<>+*'\"$-]", "?", text, flags=re.ASCII)


def present(settings: Mapping[str, Any]) -> Settings:
    """Without the flags that are off."""
    return {name: value for name, value in settings.items() if value is not None and value is not False}
