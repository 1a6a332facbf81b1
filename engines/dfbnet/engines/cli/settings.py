"""Turns the fields of a pydantic class into a command's options, and values back into words.

A field's docstring is its help. Its `Annotated` may hold a `Panel`, and a Typer `Option` or
`Argument` for anything else. With `parser=str`, Typer leaves the parsing to the field.
"""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from typer import Option
from typer.models import OptionInfo, ParameterInfo

from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import DfbnetError

Command: TypeAlias = Callable[..., None]
Validated = TypeVar("Validated")


def with_options(
    *classes: Any, without: Collection[str] = (), env_prefix: str | None = None
) -> Callable[[Command], Command]:
    """Gives a command an option for each field. The values arrive in its `**keywords`.

    A parameter of the command's own takes the place of the field with that name.
    """

    def decorate(command: Command) -> Command:
        parameters = {
            name: _parameter(name, field, env_prefix)
            for settings in classes
            for name, field in settings.__pydantic_fields__.items()
            if name not in without
        }
        *own, _ = signature(command).parameters.values()
        parameters |= {item.name: item.replace(kind=item.KEYWORD_ONLY) for item in own}
        # Typer reads both of these, and shows the panels in the order of the parameters.
        ordered = sorted(parameters.values(), key=_panel_position)
        command.__signature__ = Signature(ordered)  # type: ignore[attr-defined]
        command.__annotations__ = {item.name: item.annotation for item in ordered}
        return command

    return decorate


def validated(settings: type[Validated], values: Mapping[str, Any]) -> Validated:
    """The frozen settings, or an error that names the option."""
    try:
        return settings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise DfbnetError(f"there is no option named {name!r}") from None
        raise DfbnetError(
            f"{option_name(name)}: {problem['msg'].removeprefix('Value error, ')}"
        ) from None


def option_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def as_words(values: Mapping[str, object]) -> list[str]:
    """The options that give these values. None and False give no option."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(option_name(name))
        elif value is not None and value is not False:
            words += [option_name(name), *map(str, value if isinstance(value, tuple) else [value])]
    return words


def _parameter(name: str, field: FieldInfo, env_prefix: str | None) -> Parameter:
    info = copy(_first(ParameterInfo, field.metadata) or Option())
    info.help = info.help or " ".join((field.description or "").split())
    info.rich_help_panel = info.rich_help_panel or _first(Panel, field.metadata)
    info.envvar = env_prefix and env_prefix + name.upper()
    if isinstance(info, OptionInfo) and field.default is False:
        # Or Typer would add a --no-... twin.
        info.default = option_name(name)
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[str if info.parser is str else field.annotation, info],
    )


def _panel_position(parameter: Parameter) -> int:
    info = _first(ParameterInfo, getattr(parameter.annotation, "__metadata__", []))
    return [None, *Panel].index(info and info.rich_help_panel)


def _first(kind: type, metadata: Collection[object]) -> Any:
    return next((item for item in metadata if isinstance(item, kind)), None)
