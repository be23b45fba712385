"""What the shell offers for a value: built-in models, GPUs, stacks, choices and fields. click offers the flags."""

from functools import partial

import click
from click.shell_completion import CompletionItem


def complete_values(group: click.Group) -> None:
    """Called only while the shell asks, so an ordinary start pays nothing for it."""
    load = group.get_command

    def get_command(ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = load(ctx, cmd_name)
        for parameter in command.params if command else ():
            if isinstance(parameter.type, click.types.StringParamType):
                parameter.shell_complete = partial(_offers, cmd_name, parameter)  # type: ignore[method-assign]
        return command

    group.get_command = get_command  # type: ignore[method-assign]


def _offers(command: str, parameter: click.Parameter, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    words = [word for word in _words(command, parameter, incomplete) if word.startswith(incomplete)]
    return [*map(CompletionItem, words)] or [CompletionItem(incomplete, type="file")]


def _words(command: str, parameter: click.Parameter, incomplete: str) -> list[str]:
    from flopcast.cli.options import JOB_FLAGS, SERVE_FLAGS
    from flopcast.cli.rl import RL_FLAGS
    from flopcast.workloads.json_schema import fields_and_words

    fields = fields_and_words()
    if parameter.name == "settings":
        field, equals, _ = incomplete.partition("=")
        return [f"{field}={word}" for word in fields.get(field, [])] if equals else [*fields]
    flags = JOB_FLAGS | SERVE_FLAGS if command == "serve" else RL_FLAGS | SERVE_FLAGS | JOB_FLAGS
    flag = parameter.opts[-1].lstrip("-")
    return fields.get(flags[flag][0] if flag in flags else flag, [])
