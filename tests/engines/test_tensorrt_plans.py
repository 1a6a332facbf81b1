"""Real plans from the product's builder, and the cache that keeps them."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dfbnet.engines import BackendError, Classifier
from dfbnet.engines.backends.tensorrt import backend, builder, progress
from dfbnet.engines.backends.tensorrt.builder import build_plan
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import cache_folder
from helpers import build_target
from standin import DRIVER_LIBRARIES
from standin.tensorrt_runtime import PLANS

trt = pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def driver_library():
    """A plan's cache is the same under either. The chain's own tests run TensorRT on both."""
    return "cuda-bindings"


def load(bundle):
    Classifier.load(bundle, backend="tensorrt").close()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_graph_builds(bundle_in, precision, tmp_path):
    bundle = Bundle.open(bundle_in[precision])
    graphs = (*bundle.manifest.segments, bundle.manifest.main_stream)
    plans = {
        build_plan(trt, bundle.path(g.file), g, build_target(tmp_path, (1, 8))) for g in graphs
    }
    assert len(plans - {b""}) == len(graphs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_timings_are_saved_and_offered_to_the_next_build(bundle, tmp_path, monkeypatch, capfd):
    # TensorRT-RTX has the calls of the full TensorRT, though they do nothing there.
    monkeypatch.setattr(builder, "is_rtx", lambda _: False)
    offered, create = [], trt.IBuilderConfig.create_timing_cache
    monkeypatch.setattr(
        trt.IBuilderConfig,
        "create_timing_cache",
        lambda config, saved: offered.append(saved) or create(config, saved),
    )
    opened, timings = Bundle.open(bundle), tmp_path / "timings"
    graph = opened.manifest.main_stream
    build_plan(trt, opened.path(graph.file), graph, build_target(tmp_path))
    saved = timings.read_bytes()
    build_plan(trt, opened.path(graph.file), graph, build_target(tmp_path))
    assert saved
    assert offered == [b"", saved]
    assert capfd.readouterr().out == ""


def test_a_graph_that_tensorrt_cannot_read_is_named(bundle, tmp_path):
    graph = Bundle.open(bundle).manifest.main_stream
    (tmp_path / "bad.onnx").write_bytes(b"not a graph")
    with pytest.raises(BackendError, match=r"cannot read bad\.onnx"):
        build_plan(trt, tmp_path / "bad.onnx", graph, build_target(tmp_path))


@pytest.mark.slow
def test_replicas_that_start_together_build_once(gpu, own_bundle):
    with ThreadPoolExecutor(3) as replicas:
        list(replicas.map(load, [own_bundle] * 3))
    assert gpu.builds == len(list(own_bundle.glob("engines/*.plan"))) == 3


@pytest.mark.slow
def test_a_damaged_or_stale_plan_is_rebuilt_and_never_loaded(gpu, own_bundle, monkeypatch):
    load(own_bundle)
    plan = next(own_bundle.glob("engines/*.plan"))
    plan.write_bytes(plan.read_bytes()[:-10])
    load(own_bundle)
    assert gpu.builds == 4
    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "99.0")
    load(own_bundle)
    assert gpu.builds == 7
    gpu.compute_capability = (8, 6)
    load(own_bundle)
    assert gpu.builds == 10


@pytest.mark.slow
def test_a_read_only_bundle_keeps_its_plans_in_the_cache(gpu, own_bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("DFBNET_CACHE", str(tmp_path / "cache"))
    # Permission bits would not stop root.
    monkeypatch.setattr(os, "access", lambda path, mode: path != own_bundle)
    load(own_bundle)
    load(own_bundle)
    assert not (own_bundle / "engines").exists()
    assert gpu.builds == len(list(cache_folder().glob("engines/*.plan"))) == 3


def plans_of(bundle):
    return [PLANS[path.read_bytes()] for path in bundle.glob("engines/*.plan")]


@pytest.mark.parametrize("driver_library", DRIVER_LIBRARIES)
@pytest.mark.parametrize(("free", "allowed"), [(2 << 30, 512 << 20), (80 << 30, 4 << 30)])
@pytest.mark.slow
def test_a_build_leaves_most_of_the_gpu_to_others(gpu, own_bundle, free, allowed):
    gpu.free_memory = free
    load(own_bundle)
    assert [plan.workspace for plan in plans_of(own_bundle)] == [allowed] * 3


def test_a_long_build_shows_progress(bundle, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    opened = Bundle.open(bundle)
    graph = opened.manifest.main_stream
    with caplog.at_level("INFO", "dfbnet"):
        build_plan(trt, opened.path(graph.file), graph, build_target(tmp_path))
    assert re.search(r"Building main-stream\S+, \d+ s so far: .+ \d+/\d+", caplog.text)


@pytest.mark.slow
def test_turing_gets_a_plan_of_its_own_and_only_in_fp16(gpu, bundle_in, tmp_path):
    gpu.compute_capability = (7, 5)
    ignored = shutil.ignore_patterns("engines")
    load(half := shutil.copytree(bundle_in["fp16"], tmp_path / "half", ignore=ignored))
    targets = [plan.compute_capabilities for plan in plans_of(half)]
    assert targets == [[trt.ComputeCapability.SM75]] * 3
    with pytest.raises(BackendError, match="only fp16, not fp32; export with --precision fp16"):
        load(bundle_in["fp32"])


@pytest.mark.slow
def test_kernels_are_compiled_once_for_a_driver(gpu, own_bundle):
    def compiled_by_a_load():
        gpu.compilations = 0
        load(own_bundle)
        return gpu.compilations

    # Four buckets for each segment, and a larger one for the first.
    assert [compiled_by_a_load(), compiled_by_a_load()] == [13, 0]
    next(own_bundle.glob("engines/segment-3.*.kernels")).write_bytes(b"damaged")
    assert [compiled_by_a_load(), compiled_by_a_load()] == [4, 0]
    gpu.driver_version += 10
    assert [compiled_by_a_load(), compiled_by_a_load()] == [13, 0]


@pytest.mark.slow
def test_the_full_tensorrt_needs_none_of_rtxs_calls(gpu, own_bundle, monkeypatch):
    # The plans come first, since the real builder here is RTX's.
    load(own_bundle)
    monkeypatch.setattr(backend, "is_rtx", lambda _: False)
    monkeypatch.delattr(sys.modules["tensorrt"].ICudaEngine, "create_runtime_config")
    with Classifier.load(own_bundle, backend="tensorrt") as classifier:
        assert classifier.backend == "tensorrt"
