"""Every command's options: their help, and the way from words to settings and back."""

import subprocess
import sys
from pathlib import Path

import pytest
from make_commands import commands

from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.cli.settings import as_words, validated
from dfbnet.engines.errors import DfbnetError
from dfbnet.export import optimize
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.server.settings import Address, Settings

REQUIRED = {
    OptimizerSettings: {"model": "m", "data": None, "out": "b"},
    Settings: {"bundles": ["b"]},
    Address: {},
}


COMMANDS = {name.removeprefix("dfbnet "): command for name, command in commands().items()}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_help_and_only_a_few_come_first(name):
    shown = [item for item in COMMANDS[name].params if not item.hidden]
    assert COMMANDS[name].help
    assert [item.name for item in shown if not (item.help or "").endswith(".")] == []
    panels = [item.rich_help_panel for item in shown if item.param_type_name == "option"]
    assert panels.count(None) <= 6
    assert set(panels) <= {None, *Panel}


def test_help_imports_no_heavy_library():
    code = f"""
import contextlib, sys
from dfbnet import cli
for name in {[*COMMANDS]}:
    is_export = name == "export-engines"
    sys.argv[1:] = ["--help"] if is_export else [name, "--help"]
    with contextlib.suppress(SystemExit):
        (cli.export_main if is_export else cli.main)()
print(sorted({{"torch", "fastapi", "grpc", "scipy"}} & set(sys.modules)))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.count("Usage:") == len(COMMANDS)
    assert printed.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        (OptimizerSettings, {"batch_size": 0}, "--batch-size: .* greater than or equal to 1"),
        (OptimizerSettings, {"max_images": 0}, "--max-images: "),
        (OptimizerSettings, {"preprocessing": "kerass"}, "--preprocessing: .*'keras'"),
        (OptimizerSettings, {"mean": (0.5, 0.5)}, "--mean: "),
        (OptimizerSettings, {"labels": {"cat", "dog"}}, "--labels: "),
        (OptimizerSettings, {"device": "cuda"}, "--device takes a GPU's number or cpu"),
        (Settings, {"deadline": float("inf")}, "--deadline: "),
        (Settings, {"triton_output": "logits,scores"}, "--triton-output: "),
        (Settings, {"max_queu": 1}, "no option named 'max_queu'"),
        (Address, {"grpc_port": "0"}, "--grpc-port: "),
    ],
)
def test_an_invalid_value_is_refused_by_its_options_name(settings, given, message):
    with pytest.raises(DfbnetError, match=message):
        validated(settings, REQUIRED[settings] | given)


@pytest.mark.parametrize(
    ("name", "given", "parsed"),
    [
        ("tag_threshold", "0.35", 0.35),
        ("tag_threshold", "tags.csv", Path("tags.csv")),
        ("labels", "labels.txt", Path("labels.txt")),
        ("labels", ["cat", "dog"], ["cat", "dog"]),
        ("flag", "weapon=0.2", ["weapon=0.2"]),
        ("flag", ("a", "b"), ["a", "b"]),
        ("device", "1", 1),
        ("output_name", 0, "0"),
        ("data", "s3://bucket/images", "s3://bucket/images"),
    ],
)
def test_a_setting_takes_text_and_python_values_alike(name, given, parsed):
    settings = validated(OptimizerSettings, REQUIRED[OptimizerSettings] | {name: given})
    assert getattr(settings, name) == parsed


def test_the_python_function_names_a_wrong_keyword(tmp_path):
    with pytest.raises(DfbnetError, match="no option named 'max_disagrement'"):
        optimize("m", None, tmp_path, max_disagrement=0.01)


def test_values_become_words_that_the_command_reads_back():
    values = {"labels": "my labels.txt", "one_label": True, "top_label": False, "size": None}
    values |= {"train_minutes": 0, "mean": (0.1, -0.2, 0.3)}
    words = ["m", "--out", "b", *as_words(values)]
    read = COMMANDS["optimize"].make_context("optimize", words).params
    assert {name: read[name] for name in values} == values
