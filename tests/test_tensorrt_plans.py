"""Real plans from the product's builder, and the cache that keeps them."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dfbnet.engines import BackendError, Classifier
from dfbnet.engines.backends import trt_builder
from dfbnet.engines.backends.trt_builder import build_plan
from dfbnet.engines.bundle import Bundle
from dfbnet.engines.files import cache_folder

trt = pytest.importorskip("tensorrt_rtx")


def load(bundle):
    Classifier.load(bundle, backend="tensorrt").close()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_graph_builds(bundle_in, precision, tmp_path):
    bundle = Bundle.open(bundle_in[precision])
    graphs = (*bundle.manifest.segments, bundle.manifest.main_stream)
    plans = {build_plan(trt, bundle.path(g.file), g, (1, 8), tmp_path / "timings") for g in graphs}
    assert len(plans - {b""}) == len(graphs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_timings_are_saved_and_offered_to_the_next_build(bundle, tmp_path, monkeypatch, capfd):
    # TensorRT-RTX has the calls of the full TensorRT, though they do nothing there.
    monkeypatch.setattr(trt_builder, "_is_rtx", lambda _: False)
    offered, create = [], trt.IBuilderConfig.create_timing_cache
    monkeypatch.setattr(
        trt.IBuilderConfig,
        "create_timing_cache",
        lambda config, saved: offered.append(saved) or create(config, saved),
    )
    opened, timings = Bundle.open(bundle), tmp_path / "timings"
    graph = opened.manifest.main_stream
    build_plan(trt, opened.path(graph.file), graph, (1,), timings)
    saved = timings.read_bytes()
    build_plan(trt, opened.path(graph.file), graph, (1,), timings)
    assert saved
    assert offered == [b"", saved]
    assert capfd.readouterr().out == ""


def test_a_graph_that_tensorrt_cannot_read_is_named(bundle, tmp_path):
    graph = Bundle.open(bundle).manifest.main_stream
    (tmp_path / "bad.onnx").write_bytes(b"not a graph")
    with pytest.raises(BackendError, match=r"cannot read bad\.onnx"):
        build_plan(trt, tmp_path / "bad.onnx", graph, (1,), tmp_path / "timings")


def test_replicas_that_start_together_build_once(gpu, own_bundle):
    with ThreadPoolExecutor(3) as replicas:
        list(replicas.map(load, [own_bundle] * 3))
    assert gpu.builds == len(list(own_bundle.glob("engines/*.plan"))) == 3


def test_a_damaged_or_stale_plan_is_rebuilt_and_never_loaded(gpu, own_bundle, monkeypatch):
    load(own_bundle)
    plan = next(own_bundle.glob("engines/*.plan"))
    plan.write_bytes(plan.read_bytes()[:-10])
    load(own_bundle)
    assert gpu.builds == 4
    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "99.0")
    load(own_bundle)
    assert gpu.builds == 7
    monkeypatch.setattr(sys.modules["pycuda.driver"].Device, "compute_capability", lambda _: (9, 0))
    load(own_bundle)
    assert gpu.builds == 10


def test_a_read_only_bundle_keeps_its_plans_in_the_cache(gpu, own_bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("DFBNET_CACHE", str(tmp_path / "cache"))
    # Permission bits would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: path != own_bundle)
    load(own_bundle)
    load(own_bundle)
    assert not (own_bundle / "engines").exists()
    assert gpu.builds == len(list(cache_folder().glob("engines/*.plan"))) == 3
