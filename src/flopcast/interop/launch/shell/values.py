"""Values that the script alone does not fix, and the tests and sums that may depend on them.

Such a value is a mark inside ordinary text, so it travels through assignments and strings like any other.
"""

import ast
import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

# Characters for private use: a variable that is not set, and a value that only running the script would show.
UNSET, OPAQUE, END = "\ue000", "\ue001", "\ue002"
MARK = re.compile(f"([{UNSET}{OPAQUE}])(\\w*)([^{UNSET}{OPAQUE}{END}]*){END}")  # kind, variable, options at stake
MAX_SUM_CHARS, MAX_PATTERN_CHARS = 500, 200

_ORDER: dict[str, Callable[[Any, Any], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_SUMS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else None,
    ast.LShift: lambda a, b: a << b if 0 <= b < 64 else None,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    **dict(zip((ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE), _ORDER.values(), strict=True)),
}


def unset(name: str) -> str:
    return f"{UNSET}{name}{END}"


def opaque(name: str = "", options: str = "") -> str:
    return f"{OPAQUE}{name}{options}{END}"


def is_known(text: str) -> bool:
    return END not in text


def as_run(text: str) -> str:
    """What bash would see, where a variable that is not set is empty."""
    return MARK.sub(lambda mark: "" if mark[1] == UNSET else mark[0], text)


def shown(text: str) -> str:
    return MARK.sub(lambda mark: f"${mark[2] or '(...)'}", text)


def matches(text: str, pattern: str) -> bool:
    return len(pattern) <= MAX_PATTERN_CHARS and fnmatchcase(text[:MAX_PATTERN_CHARS], pattern)


def whole_number(source: str) -> int | None:
    """The value of integer arithmetic without names, or None."""
    if len(source) > MAX_SUM_CHARS or not re.fullmatch(r"[\d\s()+*/%<>=!-]+", source, re.ASCII):
        return None
    try:
        return _sum(ast.parse(" ".join(source.split()).replace(")(", ")!("), mode="eval").body)
    except (SyntaxError, KeyError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return None


def _sum(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op=op, operand=operand):
            return int(_SUMS[type(op)](_sum(operand)))
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            if abs(result := int(_SUMS[type(op)](_sum(left), _sum(right)))) < 2**63:
                return result
    raise ArithmeticError


def holds(words: list[str]) -> bool | None:
    """The outcome of `[ ... ]`, or None where it depends on files or on a command's output."""
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        cuts = [index for index, word in enumerate(words) if word in joints]
        if cuts and "(" not in words:
            spans = zip([-1, *cuts], [*cuts, len(words)], strict=True)
            outcomes = {holds(words[start + 1 : end]) for start, end in spans}
            if decisive in outcomes:
                return decisive
            return None if None in outcomes else not decisive
    if words[:1] == ["!"] and len(words) <= 4:
        return None if (inner := holds(words[1:])) is None else not inner
    words = [as_run(word) for word in words]
    if not all(map(is_known, words)):
        return None
    match words:
        case []:
            return False
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return matches(left, right) == (sign != "!=")
        case [left, sign, right] if sign in _ORDER:
            numbers = whole_number(left), whole_number(right)
            return None not in numbers and _ORDER[sign](*numbers)
    return None
