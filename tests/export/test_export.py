import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from dfbnet.engines import BackendError, BundleError, Classifier, DfbnetError
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import sha256_of
from dfbnet.engines.runtime.probes import Probes
from dfbnet.export import graph_writer
from dfbnet.export.exporter import export_bundle
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.networks.architecture import Architecture
from dfbnet.models.synthetic import untrained_checkpoint
from helpers import PREPROCESSING, ROOT, edit_manifest, run
from networks import groups, reference_scores

ONE_EXIT = Architecture(stem_channels=4, groups=groups(4, 8), preactivation=True, dropout=0.3)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_fp16_graph_takes_bytes_and_gives_half_features_and_full_scores(bundle_in):
    bundle = Bundle.open(bundle_in["fp16"])
    path = bundle.path(bundle.manifest.segments[0].file)
    graph, kinds = onnx.load(path).graph, onnx.TensorProto
    tensors = [item.type.tensor_type for item in (*graph.input, *graph.output)]
    assert [item.elem_type for item in tensors] == [kinds.UINT8, kinds.FLOAT16, kinds.FLOAT]
    assert all(item.shape.dim[0].dim_param for item in tensors)
    assert {node.op_type for node in graph.node if "pixels" in node.input} == {"Cast"}
    assert str(ROOT).encode() not in path.read_bytes()


def test_no_trunk_layer_is_in_two_segments(bundle, checkpoint):
    opened = Bundle.open(bundle)

    def convolutions(graph):
        return sum(n.op_type == "Conv" for n in onnx.load(opened.path(graph.file)).graph.node)

    def expected(module):
        return sum(isinstance(layer, torch.nn.Conv2d) for layer in module.modules())

    assert sum(map(convolutions, opened.manifest.segments)) == expected(checkpoint.network)
    assert convolutions(opened.manifest.main_stream) == expected(checkpoint.network.path(-1))


@pytest.mark.slow
def test_the_command_replaces_a_bundle_and_keeps_other_files(own_bundle, tmp_path, pixels):
    single = untrained_checkpoint(ONE_EXIT, PREPROCESSING)
    single.save(tmp_path / "single.safetensors")
    (own_bundle / "notes.onnx").write_text("mine")
    previous = {file.name for file in Bundle.open(own_bundle).manifest.files}
    done = run(
        *("export-engines", tmp_path / "single.safetensors", "--out", own_bundle),
        *("--max-batch", 1, "--device", "cpu"),
    )
    assert "will be built at first load" in done.stdout
    listed = {file.name for file in Bundle.open(own_bundle).manifest.files}
    assert {path.name for path in own_bundle.glob("[!.]*")} == {
        *listed,
        *previous,
        "manifest.json",
        "previous.json",
        "notes.onnx",
    }
    got = [item.probabilities for item in Classifier.load(own_bundle).classify(pixels[:3])]
    np.testing.assert_allclose(got, reference_scores(single.network, pixels[:3])[0], atol=1e-3)


@pytest.mark.slow
def test_with_a_gpu_the_engines_are_built_too(gpu, tmp_path, monkeypatch):
    # The exporter itself is to see the machine as it is.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    untrained_checkpoint(ONE_EXIT, PREPROCESSING).save(tmp_path / "single.safetensors")
    exported = export_bundle(tmp_path / "single.safetensors", tmp_path / "out", "fp16", max_batch=2)
    assert (exported.backend, gpu.builds) == ("tensorrt", 2)
    Classifier.load(tmp_path / "out").close()
    Classifier.load(tmp_path / "out", main_only=True).close()
    assert gpu.builds == 2


def test_a_wrong_graph_fails_the_export_and_harms_no_bundle(
    checkpoint_file, own_bundle, monkeypatch
):
    cut = graph_writer.cut

    def cut_badly(*arguments):
        segments, full_model = cut(*arguments)
        segments[0].head[-1].bias[0] += 0.1
        return segments, full_model

    monkeypatch.setattr(graph_writer, "cut", cut_badly)
    before = contents(own_bundle)
    with pytest.raises(DfbnetError, match=r"scores of segment-1.*away from PyTorch's"):
        export_bundle(checkpoint_file, own_bundle, "fp32")
    assert contents(own_bundle) == before


def test_somebody_elses_manifest_is_not_overwritten(checkpoint_file, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(BundleError, match="is not dfbnet's"):
        export_bundle(checkpoint_file, tmp_path, "fp32")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_back_end_that_misses_the_probes_never_serves(own_bundle, backend):
    opened = Bundle.open(own_bundle)
    probes, path = Probes.read(opened), opened.path(opened.manifest.probes)
    probes.scores[1, 5, 0] += 0.002
    path.write_bytes(probes.to_bytes())
    edit_manifest(own_bundle, probes={"name": path.name, "sha256": sha256_of(path)})
    with pytest.raises(BackendError, match=r"probe 6 alone are 0\.002 away"):
        Classifier.load(own_bundle, backend=backend)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b: next(b.glob("segment-2*")).write_bytes(b"x"), r"segment-2.*is damaged"),
        (lambda b: next(b.glob("probes*")).unlink(), r"probes.*is missing"),
        (lambda b: (b / "manifest.json").write_text("{"), r"manifest\.json is damaged"),
        (lambda b: (b / "manifest.json").unlink(), "is not a bundle"),
        (lambda b: edit_manifest(b, format_version=5), "upgrade dfbnet"),
        (lambda b: edit_manifest(b, thresholds=[0.5]), "do not fit 3 segments"),
        (lambda b: edit_manifest(b, labels=["a", "b"]), "2 labels do not fit"),
        (lambda b: edit_manifest(b, probes={"name": "../x", "sha256": ""}), r"probes\.name"),
    ],
)
def test_a_bad_bundle_is_refused_by_name(own_bundle, damage, cause):
    damage(own_bundle)
    with pytest.raises(BundleError, match=cause):
        Classifier.load(own_bundle)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_may_be_saved_by_a_windows_editor(own_bundle, encoding):
    before, path = Bundle.open(own_bundle), own_bundle / "manifest.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert Bundle.open(own_bundle) == before


def test_a_bad_checkpoint_is_refused_by_name(checkpoint_file, tmp_path):
    (tmp_path / "cut").write_bytes(checkpoint_file.read_bytes()[:-9])
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "foreign")
    for name, cause in (
        ("cut", "damaged"),
        ("foreign", "not written by"),
        ("gone", "no checkpoint"),
    ):
        with pytest.raises(BundleError, match=cause):
            Checkpoint.load(tmp_path / name)
