"""An answer to the page, with its messages in plain words."""

from typing import Any

from msgspec import to_builtins

from flopcast.report.plain_words import pieces_of, plain

_TEXTS = ("verdict", "plan", "limit", "note", "tip", "rows")
_LINKED = ("warnings", "assumed")  # the page makes a link of each field that these name
_AS_TYPED = ("job", "fields", "changes", "settings", "facts")  # these hold keys, and the user's own texts


def worded(answer: object) -> Any:
    return _worded(to_builtins(answer), "")


def _worded(part: Any, key: str) -> Any:
    """`key` is that of the nearest table above. An `error` stays as it is, beside its `words`."""
    if key in _AS_TYPED:
        return part
    if isinstance(part, dict):
        words = {"words": pieces_of(part["error"])} if isinstance(part.get("error"), str) else {}
        return {name: _worded(value, name) for name, value in part.items()} | words
    if isinstance(part, list | tuple):
        return [_worded(item, key) for item in (dict.fromkeys(part) if key in _LINKED else part)]
    if isinstance(part, str) and key in (*_TEXTS, *_LINKED):
        return pieces_of(part) if key in _LINKED else plain(part)
    return part
