"""Writes commands.md from the commands' own help, so that the two cannot differ."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

from dfbnet import cli

PAGE = Path(__file__).with_name("commands.md")
_INTRODUCTION = """\
# Commands

<!-- make_commands.py writes this page from the commands' help. -->

`--help` shows the same. Rates are fractions: 0.01 is 1%. With `--json`, the result goes to standard
output and progress to standard error. A failure prints one message, and has a non-zero exit status.

- **With no bundle,** a command uses the bundled CIFAR-10 model.
- **The cache folder** is `DFBNET_CACHE`, or `~/.cache/dfbnet` on Linux.
- **Each option of `serve`** is also an environment variable: `--main-only` is `DFBNET_MAIN_ONLY`.
  The bundles are `DFBNET_BUNDLES`, with `:` between them.
"""


def commands() -> dict[str, Any]:
    """Each command, by the words that start it."""
    group: Any = get_command(cli.program())
    found = {f"dfbnet {name}": command for name, command in group.commands.items()}
    return found | {"export-engines": get_command(cli.export_program())}


def page() -> str:
    lines = (line for name, command in commands().items() for line in _section(name, command))
    return _INTRODUCTION + "\n".join(lines) + "\n"


def _section(name: str, command: Any) -> Iterator[str]:
    yield from ("", f"## {name}", "", *(command.help.split("\n\n")[:1]), "")
    parameters = command.params
    if name == "dfbnet attach":
        shared = {item.name for item in commands()["dfbnet optimize"].params}
        lacks = sorted(shared - {item.name for item in parameters})
        listed = ", ".join(f"`--{item.replace('_', '-')}`" for item in lacks)
        yield f"It takes the options of [`optimize`](#dfbnet-optimize), except {listed}."
        return
    groups = defaultdict(list, {None: []})
    for parameter in parameters:
        groups[parameter.rich_help_panel].append(parameter)
    yield from ("| Option | Default | Meaning |", "| --- | --- | --- |")
    for title, group in groups.items():
        if title:
            yield f"| **{title}** | | |"
        yield from (_row(parameter, name != "dfbnet serve") for parameter in group)


def _row(parameter: Any, names_variable: bool) -> str:
    is_option = parameter.opts[0].startswith("-")
    names = [*parameter.opts, *parameter.secondary_opts] if is_option else [parameter.name.upper()]
    meaning = parameter.help
    if choices := getattr(parameter.type, "choices", None):
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
    if parameter.envvar and names_variable:
        meaning += f" Also `{parameter.envvar}`."
    cells = [", ".join(f"`{name}`" for name in names), _default(parameter), meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _default(parameter: Any) -> str:
    value = parameter.default
    if parameter.required:
        return "Required"
    if value is None or value is False or value == "":
        return ""
    if value is True:
        return f"`{parameter.opts[0]}`"
    return f"{value:,}" if isinstance(value, int | float) else f"`{value}`"


if __name__ == "__main__":
    PAGE.write_text(page())
