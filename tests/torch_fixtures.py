"""Fixtures for the tests that trace, export or train. They import torch."""

import logging
import sys
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch import nn
from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

from dfbnet import cli
from dfbnet.export import graph_writer, trial_graphs
from dfbnet.export.graphs import to_onnx
from dfbnet.models.segments import Segment

_EXPORTED = {}
_REGISTRY = staticmethod(cache(ONNXRegistry.from_torchlib))
_LIST_OPERATORS = cache(export_utils._materialize_cpp_cia_ops)


@contextmanager
def tracing_quickly():
    """Saves each export half of its time, which goes on work that is the same every time."""
    # pytest gives this logger a handler, and torch then prints every graph for it.
    trace = logging.getLogger("torch.__trace")
    trace.propagate, trace.handlers = True, []
    trace.setLevel(logging.WARNING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", _REGISTRY)
        patch.setattr(export_utils, "_materialize_cpp_cia_ops", _LIST_OPERATORS)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_tracing():
    with tracing_quickly():
        yield


@pytest.fixture(scope="module")
def shared_exports():
    """A module that an earlier test exported is not exported again."""

    def once(module, example, *names):
        layers, kind = module, None
        if isinstance(module, Segment):
            # With no branches, the full model is the one segment in another `Sequential`.
            is_wrapped = isinstance(module.trunk, nn.Sequential) and len(module.trunk) == 1
            layers = nn.ModuleList([module.trunk[0] if is_wrapped else module.trunk, module.head])
            # The same weights may end in a softmax in one test, and in sigmoids in the next.
            kind = module.task.spec.has_sigmoids, module.task.spec.is_raw
        key = repr((trial_graphs._digest(layers), kind, example.shape, example.dtype, names))
        if key not in _EXPORTED:
            _EXPORTED[key] = to_onnx(module, example, *names)
        return _EXPORTED[key]

    with pytest.MonkeyPatch.context() as patch:
        for user in (graph_writer, trial_graphs):
            patch.setattr(user, "to_onnx", once)
        yield


@pytest.fixture
def command(monkeypatch, capsys):
    """`dfbnet` in this process, which has imported torch already. It returns what was printed."""
    monkeypatch.setattr(logging.getLogger("dfbnet"), "handlers", [])

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["dfbnet", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        printed = capsys.readouterr()
        assert (end.value.code or 0) == status, printed.err
        return printed

    yield call
    # `train` sets this for its process, and Hypothesis then refuses to draw floats in later tests.
    torch.set_flush_denormal(False)
