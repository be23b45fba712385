"""Following a script to the commands that it would start, as if it were run with no arguments.

Where a condition depends on files or on a command's output, both ways are followed, and what they disagree on becomes
unknown.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile

from flopcast.base.errors import InputError
from flopcast.interop.launch.shell.syntax import DECLARERS, Assignment, Command, Compound, Statement, parse
from flopcast.interop.launch.shell.values import as_run, holds, is_known, matches, opaque, shown, whole_number
from flopcast.interop.launch.shell.variables import Values, Variables

MAX_ROUNDS = 1000
_SUM_ASSIGNMENT = re.compile(r"[\s(]*([A-Za-z_]\w*)\s*([-+*/]?)=(?!=)(.*)", re.DOTALL)
_SILENT = ("echo", "printf", *DECLARERS, "set", "mkdir", "cd", ":")
_RUNS_A_STRING = re.compile(r"-[a-z]*c[a-z]*")
_DEVICES = ("CUDA_VISIBLE_DEVICES", "NPROC_PER_NODE", "NNODES")
Outcome = bool | None


class Script(Variables):
    def __init__(self, text: str, environment: Mapping[str, str], read: Callable[[str], str | None]) -> None:
        """`read` gives the text of a file that the script sources, or None."""
        super().__init__(environment)
        self.commands: list[list[str]] = []
        self.devices: dict[tuple[str, ...], dict[str, str]] = {}  # by command, the variables that choose its GPUs
        self.files: dict[str, str] = {}  # that the script writes from here-documents
        self.unread: list[str] = []
        self._read, self._functions, self._has_left = read, dict[str, Statement](), False
        self._has_broken = self._has_returned = False
        self._hidden: list[Values] = []  # for each function under way, what its locals hide
        self._follow(text)

    def output_of(self, source: str) -> str:
        """Known only if it ends in `echo`, `expr` or `cat` of a here-document, after nothing but assignments."""
        self.spend(len(source) + len(self.values))
        try:
            commands = parse(source, self.depth).bodies
        except InputError:
            return opaque()
        simple = [command for command in commands if isinstance(command, Command)]
        if not simple or simple != commands or any(command.words for command in simple[:-1]):
            return opaque()
        outer, self.values, self.depth = self.values, dict(self.values), self.depth + 1
        for command in simple[:-1]:
            self._run(command)
        words = self.fields(simple[-1].words)
        if words == ["cat"] and "<<" in simple[-1].redirects:
            words = ["echo", self.text(simple[-1].redirects["<<"]).rstrip("\n")]
        self.values, self.depth = outer, self.depth - 1
        if words[:1] == ["expr"]:
            return self.arithmetic(" ".join(words[1:]))
        return " ".join(words[1:]) if words[:1] == ["echo"] else opaque()

    def _follow(self, text: str) -> Outcome:
        self.spend(len(text))
        return self._run(parse(text, self.depth))

    def _run(self, statement: Statement) -> Outcome:
        if self._has_returned:
            return None
        self.depth += 1
        self.spend(0)
        outcome = self._command(statement) if isinstance(statement, Command) else self._compound(statement)
        self.depth -= 1
        return outcome

    def _compound(self, node: Compound) -> Outcome:
        match node.kind:
            case "group" | "arm":
                return [True, *map(self._run, node.bodies)][-1]
            case "subshell":
                self.spend(len(self.values))
                outer, outcome = dict(self.values), self._run(node.bodies[0])
                self._restore(outer)
                return outcome
            case "not":
                return None if (outcome := self._run(node.bodies[0])) is None else not outcome
            case "chain":
                return self._chain(node)
            case "arithmetic":
                return self._sum(node.names[0][1:-1])
            case "function":
                self._functions[node.names[0]] = node.bodies[0]
            case "if":
                tests = [partial(self._run, body) for body in node.bodies[:-1:2]]
                self._choose([*tests, lambda: True], [*node.bodies[1::2], *node.bodies[len(tests) * 2 :]])
            case "case":
                subject = self.text(node.words[0])
                self.note_absent(subject)
                self._choose([partial(self._selects, as_run(subject), arm) for arm in node.bodies], node.bodies)
            case "while":
                self._repeat(partial(self._run, node.bodies[0]), node.bodies[1], "")
            case "for" if node.names[0].count(";") == 2:
                start, test, step = node.names[0][1:-1].split(";")
                self._sum(start)
                self._repeat(partial(self._sum, test), node.bodies[0], step)
            case "for":
                for item in self.fields(node.words):
                    self.assign(node.names[0], [item])
                    self._run(node.bodies[0])
        return None

    def _repeat(self, test: Callable[[], Outcome], body: Statement, step: str) -> None:
        self._has_broken = False
        for _ in range(MAX_ROUNDS):
            if not (outcome := test()) or self._has_broken or self._has_returned:
                break
            self._run(body)
            self._sum(step)
        if outcome is None:  # how often it runs is not known, so neither is what it sets
            self._choose([lambda: None], [body])
        self._has_broken = False

    def _selects(self, subject: str, arm: Statement) -> Outcome:
        patterns = [self.text(word) for word in arm.words] if isinstance(arm, Compound) else []
        if "*" in patterns or is_known(subject):
            return any(matches(subject, pattern) for pattern in patterns)
        return None

    def _chain(self, node: Compound) -> Outcome:
        outcome = self._run(node.bodies[0])
        for joint, statement in zip(node.names, node.bodies[1:], strict=True):
            if joint not in ("&&", "||") or outcome == (joint == "&&"):
                outcome = self._run(statement)
            elif outcome is None:
                self._choose([lambda: None], [statement])
        return outcome

    def _choose(self, tests: list[Callable[[], Outcome]], bodies: list[Statement]) -> None:
        """Follow the first body whose test holds, and any before it whose test may."""
        ends: list[Values] = []
        is_certain = True
        had_left = self._has_left
        for test, body in zip(tests, bodies, strict=False):
            if (outcome := test()) is False:
                continue
            self.spend(len(self.values))
            before, self._has_left = dict(self.values), False
            self._run(body)
            is_certain &= bool(outcome)
            self._has_returned &= is_certain  # otherwise the rest of the function may still run
            if not self._has_left:  # a way that only complains and exits is not the way to the launch
                ends.append(self.values)
            self.values = before
            if outcome:
                ends = ends or [before]
                break
        else:
            ends.append(self.values)
        self._has_left, self.values = had_left, ends[0]
        for name in dict.fromkeys(name for end in ends[1:] for name in (*ends[0], *end)):
            if len(ways := list(dict.fromkeys(end.get(name, ()) for end in ends))) > 1:
                self.assign(name, self._agreed(name, ways))

    def _agreed(self, name: str, ways: list[tuple[str, ...]]) -> list[str]:
        """What all ways start with, and a mark for the rest that names the options in it."""
        self.spend(sum(len(item) for way in ways for item in way))
        is_array = any(len(way) > 1 for way in ways)
        words = [list(way) if is_array else " ".join(way).split() for way in ways]
        start = [word[0] for word in takewhile(lambda each: len(set(each)) == 1, zip(*words, strict=False))]
        rest = " ".join(word for alternative in words for word in alternative[len(start) :])
        mark = opaque(name, "".join(f",{flag}" for flag in dict.fromkeys(re.findall(r"--[\w.-]+", rest))))
        return [*start, mark] if is_array else [" ".join([*start, mark])]

    def _sum(self, source: str) -> Outcome:
        if target := _SUM_ASSIGNMENT.fullmatch(source.replace("++", "+=1")):
            name, sign, rest = target.groups()
            self.assign(name, [self.arithmetic(f"{name}{sign}({rest})" if sign else rest)])
            return True
        return None if (number := whole_number(self.arithmetic(source))) is None else bool(number)

    def _set(self, assignment: Assignment) -> None:
        old = list(self.values.get(assignment.name, ()))
        if assignment.is_array:
            items = (old if assignment.appends else []) + self.fields(assignment.words)
        else:
            index = whole_number(self.arithmetic(assignment.subscript)) if assignment.subscript else 0
            index = len(old) if index is None or index < 0 else index
            prefix = old[index] if assignment.appends and index < len(old) else ""
            value = prefix + self.text(assignment.words[0])
            items = [*old[:index], value, *old[index + 1 :]]
        self.assign(assignment.name, items)

    def _command(self, command: Command) -> Outcome:
        """`A=1 command` sets A for that command alone, and `local A` for its function."""
        words = self.fields(command.words)
        names = [assignment.name for assignment in command.assignments]
        before = {name: self.values[name] for name in names if name in self.values}
        if words[:1] == ["local"] and self._hidden:
            self._hidden[-1] = {name: self.values.get(name, ()) for name in (*names, *words[1:])} | self._hidden[-1]
        for assignment in command.assignments:
            self._set(assignment)
        outcome = self._obey(command, words)
        # torchtitan's run_train.sh is not followed, so its variables are kept for the reader.
        if words and words[0] not in DECLARERS and not any(word.endswith("train.sh") for word in words):
            self._restore(before)
        return outcome

    def _restore(self, values: Values) -> None:
        self.spend(len(values) and len(self.values))
        if values:
            self.values = {name: items for name, items in (self.values | values).items() if items or name not in values}

    def _obey(self, command: Command, words: list[str]) -> Outcome:
        if "<<" in command.redirects and ">" in command.redirects:
            self.files[self.text(command.redirects[">"])] = self.text(command.redirects["<<"])
        # An empty prefix, such as a launcher that is not set, leaves the next word to be the command.
        match words[len(list(takewhile(lambda word: not as_run(word), words[:-1]))) :]:
            case ["[" | "[[", *operands, _] | ["test", *operands]:
                self.note_absent(" ".join(operands))
                return holds(operands)
            case ["false" | "getopts" | "read", *_]:
                return False
            case ["exit", *_]:
                self._has_left = True
            case ["return", *_]:
                self._has_returned = bool(self._hidden)
                return None
            case ["break", *_]:
                self._has_broken = True
            case ["let", *sums]:
                self._sum(" ".join(sums))
            case ["printf", "-v", name, form, *items]:
                is_plain = form.count("%") == 1 == len(items) and "%s" in form
                self.assign(name, [form.replace("%s", items[0]) if is_plain else opaque()])
            case ["unset", *names]:
                for name in names:
                    self.values.pop(name, None)
            case ["shift", *count]:
                self.arguments = self.arguments[whole_number("".join(count)) or 1 :]
            case ["eval", *source]:
                return self._follow(" ".join(source))
            case ["source" | ".", path, *_]:
                self._source(path)
            case [name, *arguments] if name in self._functions:
                return self._call(name, arguments)
            case [name, *_] if name not in (*_SILENT, "true"):
                return self._start(words)
        return True

    def _call(self, name: str, arguments: list[str]) -> Outcome:
        outer, self.arguments = self.arguments, arguments
        self._hidden.append({})
        outcome = self._run(self._functions[name])
        self._restore(self._hidden.pop())
        self.arguments, self._has_returned = outer, False
        return outcome

    def _source(self, path: str) -> None:
        if (text := self._read(path)) is not None:
            self._follow(text)
        elif not re.search(r"activate|conda|bashrc|profile|modules", path):
            self.unread.append(shown(path))

    def _start(self, words: list[str]) -> Outcome:
        """`srun ... bash -c "..."` starts what the string says, under its own first words."""
        for index in range(1, len(words) - 1):
            if _RUNS_A_STRING.fullmatch(words[index]) and (shell := _shell_before(words, index)) is not None:
                first, outer = len(self.commands), self.arguments
                self.arguments = words[index + 3 :] or outer  # the first word after the string is $0
                self._follow(words[index + 1])
                self.arguments = outer
                self.spend(index * (len(self.commands) - first))
                self.commands[first:] = [[*words[:shell], *command] for command in self.commands[first:]]
                return None
        self.commands.append(words)
        self.devices.setdefault(tuple(words), {name: "".join(self.values.get(name, ())) for name in _DEVICES})
        return None


def _shell_before(words: list[str], index: int) -> int | None:
    """Where the shell is named, if only its own options lie between it and this word."""
    for place in range(index - 1, max(-1, index - 6), -1):
        if re.search(r"(^|/)(ba)?sh$", words[place]):
            return place
        if not words[place].startswith("-") and words[place] != "pipefail":
            break
    return None
