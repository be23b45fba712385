"""Warnings, errors and defaults in plain words, for the page and the reports.

Messages are written for the command line. The rules here go by the shape of a key or a flag, never by a sentence.
"""

import re

from msgspec import Struct

from flopcast.job.schema import Job, Plan, Rl, Serve, System, Train
from flopcast.report.field_names import name_of
from flopcast.report.visual.page import capitalized

SECTIONS: dict[str, type[Struct]] = {"system": System, "train": Train, "serve": Serve, "rl": Rl, "plan": Plan}
_KEYS = {*Job.__struct_fields__, *(key for record in SECTIONS.values() for key in record.__struct_fields__)}
# A flag is its field's key, less a unit or a leading `max_`.
_KEY_OF_FLAG = (
    {re.sub(r"^max_(?=\w+_s$)|_(s|gb|gib|g_per_kwh)$", "", key): key for key in sorted(_KEYS)}
    | {key: key for key in _KEYS}
    | {"price": "usd_per_gpu_hour", "purchase": "system.ownership.purchase_usd"}
    | {"prefill_gpu": "plan.prefill.gpu", "prefill_price": "plan.prefill.usd_per_gpu_hour"}
)
_VALUE = r"""(?:\[[^\]]*\]|[^\s;()]*[^\s,;().])"""
_SETTING = rf"[a-z]\w*(?:\.\w+)*={_VALUE}"
_MENTION = re.compile(
    r"(?<!\w)'[^']*'(?!\w)|`(?P<command>[^`]+)`"  # the user's own text, and a command to run, stay as they are
    rf"|(?<![\w./=$-])(?:(?P<set>--set )?(?:\w+\[\d+\]\.)?(?P<key>[a-z]\w*(?:\.\w+)*)"
    rf"(?:=(?P<value>{_VALUE}))?(?![\w/-])"
    r"|--(?P<negated>no-)?(?P<flag>[a-z][a-z-]*)(?![\w:=-])(?: [A-Z]+\b(?!['-]))?)"
)
_PLAN = re.compile(rf"--dp \d+(?: --[\w-]+(?: (?!--){_VALUE})?)+")
_EXAMPLE = re.compile(rf" \((?:--(?P<flag>[a-z-]+)[^()]*|(?P<settings>{_SETTING}(?:,? {_SETTING})*))\)")
# Advice for a terminal alone: a later clause or sentence with a flag that sets no field, or an "or" with any flag.
_COMMAND_FLAG = r"--(?:best|case|details|force|format|timeline|set(?! [a-z]+[.=]))(?![\w-])"
_ANY_FLAG = rf"--(?:set|{'|'.join(_KEY_OF_FLAG).replace('_', '-')})(?![\w-])"
_CLAUSE = r"(?:(?![.;] |, or ).){0,200}?"
_COMMAND_ADVICE = re.compile(
    rf"(?:(?:;|, or) {_CLAUSE}{_COMMAND_FLAG}|, or {_CLAUSE}{_ANY_FLAG}){_CLAUSE}(?=[.;](?: |$)|$)"
    rf"|(?<=\.) {_CLAUSE}{_COMMAND_FLAG}.*?\.(?= |$)"
)
# As `Notes.assume` writes a default of ours. Another tool's starts with that tool's key.
_DEFAULT = re.compile(r"(?:[^:]* [^:]*|[A-Za-z]+|(?P<key>[\w.]+)): .*[^.]")
_CONSTANT = re.compile(r"(?<![\w./'@-])[a-z][\w.@-]*(?:_|\.[a-z]+\.)\w+(?![\w/'-]|\.\w)")
_SUFFIX = re.compile("py|sh|json|ya?ml|toml|csv|jsonl|log|txt")
_SWITCHES = {"true": "yes", "false": "no", "null": "left open"}


class Mention(Struct, frozen=True):
    field: str  # dotted, or its last key alone if the message does not say which section
    name: str


def plain(message: str) -> str:
    """The message with each field's name in place of its key or flag. Those of other tools stay."""
    return "".join(piece if isinstance(piece, str) else piece.name for piece in pieces_of(message))


def pieces_of(message: str) -> list[str | Mention]:
    """As `plain`, with the names apart, so that each can be a link."""
    text = _COMMAND_ADVICE.sub("", _EXAMPLE.sub(_unless_ours, _PLAN.sub(_listed, message)))
    pieces: list[str | Mention] = []
    end = 0
    for match in _MENTION.finditer(text):
        if words := _words_for(match):
            between = text[end : match.start()]
            pieces += [", " if between == " " and end else between, *words]
            end = match.end()
    pieces.append(text[end:])
    if (default := _DEFAULT.fullmatch(text)) and not (default["key"] and pieces[0]):
        pieces = [_plain_value(piece) if isinstance(piece, str) else piece for piece in pieces]
    return [piece for piece in pieces if piece]


def _listed(plan: re.Match[str]) -> str:
    """A plan's flags as `dp 16, micro batch 1, no tp overlap`."""
    flags = (flag.removeprefix("set plan.").replace("=", " ").partition(" ") for flag in plan[0][2:].split(" --"))
    return ", ".join(f"{re.sub('[-_.]', ' ', name)} {value}".strip() for name, _, value in flags)


def _unless_ours(example: re.Match[str]) -> str:
    """Brackets that only say how to type a thing add nothing."""
    if flag := example["flag"]:
        return "" if flag == "set" or flag.replace("-", "_") in _KEY_OF_FLAG else example[0]
    return "" if _is_field(example["settings"].partition("=")[0], is_set=True) else example[0]


def _words_for(match: re.Match[str]) -> list[str | Mention]:
    if match["command"]:
        return [f"“{match['command']}”"]
    before, after = match.string[: match.start()], match.string[match.end() :]
    key, value, is_subject = match["key"], match["value"], not before and after.startswith(": ")
    if match["flag"]:
        key, value = _KEY_OF_FLAG.get(match["flag"].replace("-", "_")), match["negated"] and "false"
    elif key and "." not in key and not (match["set"] or value):
        # A single word is English, and a key before a colon is that of the user's file.
        is_ours = key in Job.__struct_fields__ or "]" in match[0] if is_subject else "_" in key and after[:1] != ":"
        key = key if is_ours else None
    if not key or not _is_field(key, is_set=bool(match["set"]) or is_subject):
        return []
    name, value = name_of(key), "" if not value or value.isupper() else f" {_SWITCHES.get(value, value)}"
    if not value and not re.match(r":? \d", after):
        name = re.sub(r" \(.*\)$", "", name)  # a unit needs a figure
    if key.startswith("env.") and before:
        name = f"a value for {name}"
    is_first = not before or before.endswith(". ")
    return [Mention(key, capitalized(name) if is_first else name), value]


def _is_field(key: str, *, is_set: bool) -> bool:
    """Any key of a model or a profile is a field. Other tools have such keys too, so they count only where set."""
    section, _, rest = key.partition(".")
    if section in SECTIONS and rest:
        return rest.partition(".")[0] in SECTIONS[section].__struct_fields__
    if not rest or _SUFFIX.fullmatch(rest):
        return key in _KEYS
    return section in ("env", "kernel") or (is_set and section in ("model", "software"))


def _plain_value(text: str) -> str:
    """Of a default of ours, where a switch, a list and a constant's name are as Python has them."""
    text = re.sub(r"(?<=: )(true|false)\b", lambda switch: _SWITCHES[switch[0]], text)
    text = re.sub(r"(?<=: )\[(.*?)\]", lambda items: items[1].replace("'", "") or "none", text)
    return _CONSTANT.sub(_constant_name, text)


def _constant_name(constant: re.Match[str]) -> str:
    is_file = _SUFFIX.fullmatch(constant[0].rpartition(".")[2])
    return constant[0] if is_file else name_of(re.sub(r"@[\d.]*\d", "", constant[0]).replace(".", "_"))
