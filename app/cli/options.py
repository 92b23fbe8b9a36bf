"""Turns settings classes into a command's flags."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click

from tasks.runtime.settings import flag_name, load, value_type

Command = Callable[..., Any]


def with_settings(**classes: type) -> Callable[[Command], Command]:
    """`@with_settings(redis=RedisSettings)` adds a flag for each field and passes the loaded `redis`."""
    fields = {field.name: field for cls in classes.values() for field in dataclasses.fields(cls)}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> Any:
            flags = {name: given.pop(f"setting_{name}") for name in fields}
            return command(**given, **{name: load(cls, flags) for name, cls in classes.items()})

        for field in reversed(fields.values()):
            _option(field)(run)
        return run

    return decorate


def _option(field: dataclasses.Field[Any]) -> Callable[[Command], Command]:
    kind, flag, name = value_type(field), flag_name(field.name), f"setting_{field.name}"
    text = field.metadata["help"]
    if kind is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", name, default=None, help=text)
    if field.default not in (None, ()):
        text += f"  [default: {field.default}]"
    if get_origin(kind) is Literal:
        metavar = "|".join(get_args(kind))
    else:
        metavar = "N" if kind in (int, float) else "TEXT"
    return click.option(flag, name, multiple=get_origin(kind) is tuple, metavar=metavar, help=text)
