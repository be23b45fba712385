"""The text of the files that are written."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

Settings = dict[str, Any]  # by flag or dotted key; True is a flag without a value
_NUMBER_OR_WORD = re.compile(r"(?:[-+]?[\d._]+(?:e[-+]?\d+)?|[-+]?\.(?:inf|nan)|true|false|null)$", re.IGNORECASE)


def yaml_text(table: Mapping[str, Any]) -> str:
    """YAML that reads the same under version 1.1, which the tools follow, and 1.2, which flopcast does."""
    import yaml

    class Writer(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    Writer.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER_OR_WORD, None)  # so that such text is quoted
    return yaml.dump(dict(table), Dumper=Writer, sort_keys=False, width=4096, allow_unicode=True).rstrip("\n")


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
    if value is True:
        return []
    return [str(item) for item in value] if isinstance(value, list) else [str(value)]


def comment(text: str) -> str:
    """One line, whatever a user's name for a model holds."""
    return "# " + re.sub(r"[^\w .,:;()/=<>+*'\"$-]", "?", text, flags=re.ASCII)


def present(settings: Mapping[str, Any]) -> Settings:
    """Without the flags that are off."""
    return {name: value for name, value in settings.items() if value is not None and value is not False}
