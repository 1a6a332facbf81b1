"""What a program can be written against: options, routes and metrics."""

from make_commands import commands
from prometheus_client.parser import text_string_to_metric_families


def options():
    """By command and parameter: its spellings, default and environment variable."""
    return {
        name.removeprefix("dfbnet "): {
            parameter.opts[0]: {
                "spellings": [*parameter.opts, *parameter.secondary_opts],
                "default": parameter.default,
                "required": parameter.required,
                "environment": parameter.envvar,
            }
            for parameter in command.params
        }
        for name, command in commands().items()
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
