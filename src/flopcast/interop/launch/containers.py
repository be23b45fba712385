"""What the containers of a Compose file or of a Kubernetes manifest start, as a shell script."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from flopcast.base.errors import InputError, quoted
from flopcast.interop.launch.draft import Draft
from flopcast.interop.launch.options import MAX_OPTIONS

MOST_WORDS, MOST_FILLED_CHARS = 1000, 2**20
_OWN_PROGRAM = re.compile(r"(\S*/)?(sh|bash|python[\d.]*|vllm|sglang)")
# Kubernetes' own API groups, and LeaderWorkerSet, whose leader states the whole of an engine's command.
_KNOWN_API = re.compile(r"([a-z]+/|[a-z.]+\.k8s\.io/|leaderworkerset\.x-k8s\.io/)?v\w+")
_COMPOSE_VARIABLE = re.compile(r"\$\$|\$\{(\w+)(?::?-([^{}$]*))?\}|\$(\w+)")
_KUBERNETES_VARIABLE = re.compile(r"\$\$|\$\(([A-Za-z_]\w*)\)")


def container_script(documents: list[Any], draft: Draft) -> str | None:
    """None for documents of another kind. The operator of a custom resource builds a command that we cannot see."""
    tables = [document for document in documents if isinstance(document, Mapping)]
    is_compose = any(isinstance(table.get("services"), Mapping) for table in tables)
    known = [document for document in documents if not _is_custom(document)]
    lines = [line for node in _nodes(known) for line in _lines_of(node, draft, is_compose=is_compose)]
    if not lines and (custom := next(filter(_is_custom, tables), None)):
        what = f"{quoted(custom['kind'])} of {quoted(custom['apiVersion'])} is a Kubernetes custom resource"
        raise InputError(f"{what}, which is not read; give the command that it starts, such as `vllm serve ...`.")
    if lines:
        _warn_of_copies(known, draft)
    return "\n".join(lines) if lines or is_compose or any("apiVersion" in table for table in tables) else None


def _is_custom(node: Any) -> bool:
    is_resource = isinstance(node, Mapping) and "kind" in node and "apiVersion" in node
    return is_resource and not _KNOWN_API.fullmatch(str(node["apiVersion"])[:200])


def _nodes(documents: list[Any]) -> Iterator[Mapping[Any, Any]]:
    waiting = list(documents)
    for _, node in zip(range(MAX_OPTIONS), waiting, strict=False):
        if isinstance(node, Mapping) and not _is_custom(node):
            yield node
            waiting += node.values() if len(waiting) < MAX_OPTIONS else ()
        elif isinstance(node, list) and len(waiting) < MAX_OPTIONS:
            waiting += node


def _lines_of(node: Mapping[Any, Any], draft: Draft, *, is_compose: bool) -> list[str]:
    """A container's environment, followed by its command."""
    if not isinstance(node.get("image"), str) and not (is_compose and "build" in node):
        return []
    words = [word for key in ("entrypoint", "command", "args") for word in _words(node.get(key), key)]
    if not words:
        return []
    own = dict(_environment(node.get("environment" if is_compose else "env")))
    if is_compose:
        own = {name: _interpolated(value, draft) for name, value in own.items()}
        words = [_interpolated(word, draft) for word in words]
    else:
        if "".join(words).count("$(") * max(map(len, own.values()), default=0) > MOST_FILLED_CHARS:
            raise InputError(
                f"env: could fill the command past the limit of {MOST_FILLED_CHARS >> 20} MiB; shorten it."
            )
        words = [_referring(word, own | draft.environment) for word in words]
    if "image" in node and not _OWN_PROGRAM.fullmatch(words[0][:200]):
        words.insert(0, _interpolated(str(node["image"]), draft))
    settings = [f"{name}={_word(value)}" for name, value in own.items() if name not in draft.environment]
    return [*settings, " ".join(map(_word, words))]


def _words(command: Any, key: str) -> list[str]:
    """Compose splits a string as a shell would."""
    if isinstance(command, str):
        try:
            command = shlex.split(command.replace("\\\n", " "))
        except ValueError:
            raise InputError(f"{key}: a quote is not closed in {quoted(command)}; close it.") from None
    if not isinstance(command, list):
        return []
    if len(command) > MOST_WORDS:
        raise InputError(f"{key}: past the limit of {MOST_WORDS:,} words; shorten it.")
    return [str(word) for word in command if not isinstance(word, Mapping | list)]


def _environment(given: Any) -> Iterator[tuple[str, str]]:
    """The variables with a plain value, from a table, a list of NAME=VALUE, or a list of `name` and `value`."""
    items = list(given.items()) if isinstance(given, Mapping) else given
    for item in items if isinstance(items, list) else ():
        pair = (item.get("name"), item.get("value")) if isinstance(item, Mapping) else item
        match pair.split("=", 1) if isinstance(pair, str) else pair:
            case [str(name), str() | int() | float() as value] if name.isascii() and name.isidentifier():
                yield name, str(value)


def _interpolated(text: str, draft: Draft) -> str:
    """Compose fills variables from the host, before any shell sees them, and turns $$ into $."""

    def filled(found: re.Match[str]) -> str:
        name, default = found[1] or found[3], found[2]
        if name in draft.environment:
            return draft.environment[name]
        if default is not None:
            draft.notes.assume(f"env.{name}", default, "the file's default")
            return default
        return found[0] if name else "$"

    return _COMPOSE_VARIABLE.sub(filled, text)


def _referring(word: str, environment: Mapping[str, str]) -> str:
    """Kubernetes fills $(NAME) from the container's environment. In a shell's script, it may also be a command."""

    def filled(found: re.Match[str]) -> str:
        if not (name := found[1]):
            return "$"
        return environment.get(name, f"${{{name}}}" if name.isupper() else found[0])

    return _KUBERNETES_VARIABLE.sub(filled, word)


def _word(text: str) -> str:
    """A variable that is still open stays so, and the script's reader asks for it."""
    return text if re.fullmatch(r"[\w${}:=./,-]+", text) else shlex.quote(text)


def _warn_of_copies(documents: list[Any], draft: Draft) -> None:
    for node in _nodes(documents):
        for key in ("replicas", "parallelism"):
            if isinstance(count := node.get(key), int) and count > 1 and not draft.is_given("system.gpus"):
                draft.notes.warn(f"{key}: {quoted(count)} is not read, so one copy is forecast; give the GPUs of all.")
