"""What a program can be written against: flags, routes, metric names and Python names."""

import importlib
import inspect
import logging
from unittest.mock import patch

import typer
from prometheus_client.parser import text_string_to_metric_families

from dfbnet import cli

MODULES = ("dfbnet.engines", "dfbnet.export", "dfbnet.models", "dfbnet.server.ray_serve")


def flags():
    """By command and parameter: its spellings, default and environment variable."""
    programs = []
    with (
        patch.object(typer.Typer, "__call__", lambda program, **_: programs.append(program)),
        # A program gives this logger a handler and a level of its own.
        patch.multiple(logging.getLogger("dfbnet"), handlers=[], level=logging.NOTSET),
    ):
        cli.main()
        cli.export_main()
    dfbnet, export = map(typer.main.get_command, programs)
    return {
        name: {
            parameter.opts[0]: {
                "spellings": [*parameter.opts, *parameter.secondary_opts],
                "default": parameter.default,
                "required": parameter.required,
                "environment": parameter.envvar,
            }
            for parameter in command.params
        }
        for name, command in {**dfbnet.commands, "export-engines": export}.items()
    }


def routes(client):
    paths = client.get("/openapi.json").json()["paths"]
    return sorted(f"{method.upper()} {path}" for path in paths for method in paths[path])


def metrics(client):
    """By name: its type and labels. The server must have answered and audited an image."""
    return {
        family.name: {"type": family.type, "labels": sorted(family.samples[0].labels)}
        for family in text_string_to_metric_families(client.get("/metrics").text)
        if family.name.startswith("dfbnet_") and family.samples
    }


def python_names():
    """By dotted name: a function's parameters, or nothing for any other object."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(item)
            for member in vars(item) if inspect.isclass(item) else ():
                if not member.startswith("_"):
                    found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(item, member))
    return found


def _parameters(item):
    if not inspect.isroutine(item):
        return []
    return [
        [parameter.name, parameter.kind.name, repr(parameter.default)]
        for parameter in inspect.signature(item).parameters.values()
    ]
