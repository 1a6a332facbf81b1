"""Writes commands.md from the commands' own help, so that the two cannot differ."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer import Context
from typer.main import get_command

from dfbnet import cli

PAGE = Path(__file__).with_name("commands.md")
_INTRODUCTION = """\
# Commands

<!-- make_commands.py writes this page from the commands' help. -->

`--help` shows the same. Rates are fractions: 0.01 is 1%. With `--json`, the result goes to standard
output and progress to standard error. A failure prints one message, and has a non-zero exit status.

- **With no bundle,** a command uses the built-in CIFAR-10 model.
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
    yield from ("", f"## {name}", "", " ".join(command.help.split()), "")
    parameters = sorted(command.params, key=_is_option)
    if name == "dfbnet attach":
        shared = {item.opts[0] for item in commands()["dfbnet optimize"].params}
        lacks = sorted(shared - {item.opts[0] for item in parameters})
        listed = ", ".join(f"`{option}`" for option in lacks)
        yield f"It takes the options of [`optimize`](#dfbnet-optimize), except {listed}."
        yield "`--out` is the `.safetensors` file to write."
        return
    groups = defaultdict(list, {None: []})
    for parameter in parameters:
        groups[parameter.rich_help_panel].append(parameter)
    yield from ("| Option | Default | Meaning |", "| --- | --- | --- |")
    for title, group in groups.items():
        if title:
            yield f"| **{title}** | | |"
        yield from (_row(item, Context(command), name != "dfbnet serve") for item in group)


def _row(parameter: Any, context: Context, names_variable: bool) -> str:
    # Typer writes a value's type, and its choices, between angle brackets.
    usage = re.sub(r" <[^|]*>", "", parameter.get_help_record(context)[0])
    meaning = " ".join(parameter.help.split())
    if parameter.envvar and names_variable:
        meaning += f" Also `{parameter.envvar}`."
    cells = [f"`{usage if _is_option(parameter) else usage.upper()}`", _default(parameter), meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _default(parameter: Any) -> str:
    value = parameter.default
    if parameter.required:
        return "Required"
    if value is None or value is False or value == "":
        return ""
    if value is True:
        return f"`{parameter.opts[0]}`"
    return f"`{value}`"


def _is_option(parameter: Any) -> bool:
    return parameter.opts[0].startswith("-")


if __name__ == "__main__":
    PAGE.write_text(page())
