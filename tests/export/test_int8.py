from contextlib import closing

import numpy as np
import onnx
import pytest

from dfbnet.engines import BackendError, Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.certificate import Certificate
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.probes import Probes
from dfbnet.export.exporter import export_bundle
from helpers import build_plans, forcing, save_images

pytestmark = pytest.mark.usefixtures("shared_exports")


@pytest.fixture(scope="module")
def folder(pixels, tmp_path_factory):
    return save_images(pixels, tmp_path_factory.mktemp("images"))


def export(checkpoint_file, out, precision, folder):
    # An untrained network is often torn between two classes.
    return export_bundle(
        checkpoint_file, out, precision, data=folder, max_batch=4, device="cpu", min_agreement=0.5
    )


@pytest.fixture(scope="module")
def exported(checkpoint_file, folder, tmp_path_factory):
    return export(checkpoint_file, tmp_path_factory.mktemp("int8"), "int8", folder)


@pytest.fixture(scope="module")
def int8_branches(checkpoint_file, folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("int8-branches")
    return export(checkpoint_file, out, "int8-branches", folder).bundle


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_each_runtimes_graphs_give_nearly_the_scores_of_fp32(
    exported, backend, gpu, pixels, scores
):
    device = 0 if backend == "tensorrt" else "cpu"
    with Classifier.load(exported.bundle.folder, backend=backend, device=device) as classifier:
        for index in range(3):
            found = [answer.probabilities for answer in classifier.classify(pixels, forcing(index))]
            assert 1e-4 < np.abs(found - scores[index]).mean() < 0.02


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_int8_branches_leave_the_full_model_exact(int8_branches, backend, gpu, pixels, scores):
    device = 0 if backend == "tensorrt" else "cpu"
    with Classifier.load(int8_branches.folder, backend=backend, device=device) as classifier:
        found = [
            [answer.probabilities for answer in classifier.classify(pixels, forcing(index))]
            for index in range(3)
        ]
    gaps = np.abs(np.subtract(found, scores))
    assert all(1e-4 < gap.mean() < 0.02 for gap in gaps[:2])
    assert gaps[2].max() < 1e-5


@pytest.mark.slow
def test_int8_branches_can_sit_on_an_fp16_trunk(
    checkpoint_file, folder, bundle_in, stand_in, pixels, scores, tmp_path
):
    bundle = export(checkpoint_file, tmp_path, "int8-branches-fp16", folder).bundle
    manifest = bundle.manifest
    assert manifest.main_stream == Bundle.open(bundle_in["fp16"]).manifest.main_stream
    assert [graph.input.dtype for graph in manifest.segments] == ["uint8", "float16", "float16"]
    assert manifest.tolerances[-1] == 0.02
    for graph in manifest.segments[:2]:
        nodes = onnx.load(bundle.path(graph.file)).graph.node
        assert "QuantizeLinear" in {node.op_type for node in nodes}

    stand_in("cuda-bindings")
    for device in ("cpu", 0):
        with Classifier.load(bundle.folder, device=device) as classifier:
            found = [
                [answer.probabilities for answer in classifier.classify(pixels, forcing(index))]
                for index in range(3)
            ]
        gaps = np.abs(np.subtract(found, scores))
        assert gaps[:2].mean() < 0.02
        assert gaps[2].max() < 0.02


def test_the_probes_hold_an_exact_full_model_to_fp32(int8_branches):
    def verify(exit_that_is_off):
        probes = Probes.read(int8_branches)
        scores = probes.scores.copy()
        scores[exit_that_is_off] += 0.01
        Probes(probes.pixels, scores).verify(chain, int8_branches.manifest.tolerances)

    with closing(Model.load(int8_branches.folder, device="cpu").chain) as chain:
        verify(0)
        with pytest.raises(BackendError, match=r"0\.01 away .* 0\.001 is allowed"):
            verify(2)


def test_int8_branches_build_in_tensorrt(int8_branches, tmp_path):
    assert len(list(int8_branches.folder.glob("*.onnx"))) == 6
    build_plans(int8_branches, tmp_path)


@pytest.mark.slow
def test_the_gpus_graphs_are_as_tensorrt_wants_them(exported, tmp_path):
    bundle = exported.bundle
    graph = onnx.load(bundle.path(bundle.manifest.main_stream.file)).graph
    made_by = {name: node for node in graph.node for name in node.output}
    constants = {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert len(convolutions) == 7
    for source in (made_by[name] for node in convolutions for name in node.input[:2]):
        zero_point = constants[source.input[2]]
        assert (source.op_type, zero_point.dtype, zero_point.any()) == (
            "DequantizeLinear",
            "int8",
            0,
        )
    assert len(list(bundle.folder.glob("*.onnx"))) == 8
    build_plans(bundle, tmp_path)


@pytest.mark.slow
def test_a_certificate_covers_only_the_graphs_that_were_calibrated(exported, gpu):
    bundle, manifest = exported.bundle, exported.bundle.manifest
    claim = {"risk": "disagreement", "bound": 0.1, "confidence": 0.9, "observed": 0}
    subject = {
        name: getattr(manifest, name) for name in ("precision", "preprocessing", "thresholds")
    }
    hashes = manifest.segment_hashes(on_cpu=True)
    certificate = Certificate(**claim, **subject, sample_size=9, tested=9, segments=hashes)
    bundle.set_defaults(manifest.thresholds, certificate)
    for device, expected in (("cpu", certificate), (0, None)):
        model = Model.load(bundle.folder, device=device)
        model.close()
        assert model.certificate == expected


@pytest.mark.slow
def test_a_bad_result_is_refused_and_the_old_bundle_stays(checkpoint_file, folder, own_bundle):
    with pytest.raises(DfbnetError, match="exit 1 gives fp32's answer for"):
        export_bundle(
            checkpoint_file, own_bundle, "int8", data=folder, device="cpu", min_agreement=1.01
        )
    assert Bundle.open(own_bundle).manifest.precision == "fp32"


@pytest.mark.slow
def test_what_int8_needs_is_named(checkpoint_file, exported, tmp_path):
    with pytest.raises(DfbnetError, match="--data"):
        export_bundle(checkpoint_file, tmp_path, "int8", device="cpu")
    with pytest.raises(BackendError, match="no int8"):
        Classifier.load(exported.bundle.folder, backend="torch", device="cpu")
