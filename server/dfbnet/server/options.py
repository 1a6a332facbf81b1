"""Gives a Typer command a flag, and its environment variable, for each field of its settings."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Annotated, TypeAlias, get_args

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo
from typer import Option

Command: TypeAlias = Callable[..., None]


def flags_from(
    *settings: type[BaseModel], panels: Mapping[str, type[BaseModel]]
) -> Callable[[Command], Command]:
    """They arrive in the command's `**flags`, parsed but not validated.

    `panels` groups the fields of a class under a title in `--help`.
    """
    titles = {name: title for title, group in panels.items() for name in group.model_fields}
    fields = {name: field for group in settings for name, field in group.model_fields.items()}

    def decorate(command: Command) -> Command:
        declared = signature(command)
        *own, _ = declared.parameters.values()
        flags = [
            _flag(name, field, titles.get(name))
            for name, field in fields.items()
            if name not in declared.parameters
        ]
        # Typer reads both.
        command.__signature__ = declared.replace(parameters=own + flags)  # type: ignore[attr-defined]
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command

    return decorate


def _flag(name: str, field: FieldInfo, panel: str | None) -> Parameter:
    option = Option(
        f"--{name.replace('_', '-')}",
        envvar=f"DFBNET_{name.upper()}",
        help=field.description,
        rich_help_panel=panel,
    )
    annotation = Annotated[_parsed_as(field), option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def _parsed_as(field: FieldInfo) -> type:
    """Text, unless every value but None is of one plain type, and the field wants no first look."""
    if any(isinstance(item, BeforeValidator) for item in field.metadata):
        return str
    kinds = set(get_args(field.annotation) or [field.annotation]) - {type(None)}
    return next((plain for plain in (bool, int, float) if kinds == {plain}), str)
