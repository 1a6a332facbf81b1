"""Of several outputs, the scores are served. The user is told which, and may choose."""

import pytest
import torch
from onnx_models import (
    HEAD,
    NORMALISED,
    WIDE_HEAD,
    assert_same,
    load,
    node,
    notes,
    own_outputs,
    save_model,
    scores_of,
    served_from,
    untyped,
)
from scipy.special import softmax
from torch import nn

from dfbnet.engines import DfbnetError
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest
from dfbnet.models.loaders.torch_files import describe_module

pytestmark = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(
    "names", [("pre_logits", "output"), ("1041", "1050"), ("prediction_features", "dense")]
)
def test_features_are_not_taken_for_the_classes(names, path):
    after = [
        node("Identity", [own], [n]) for own, n in zip(("features", "logits"), names, strict=True)
    ]
    teacher = load(save_model(path, after=after, outputs=untyped(*names)))
    assert_same(scores_of(teacher), softmax(own_outputs(path, output=1), axis=1))
    assert f"from the output {names[1]!r} [4], and not from {names[0]!r} [6]" in notes(teacher)


def test_nor_is_the_top_class(path):
    after = [node("ArgMax", ["logits"], ["pred"], axis=1), node("Abs", ["pred"], ["predicted"])]
    teacher = load(save_model(path, after=after, outputs=untyped("predicted", "pred", "features")))
    assert teacher.metadata.onnx_signature.output_name == "pred"
    after.append(node("Identity", ["logits"], ["y"]))
    teacher = load(save_model(path, after=after, outputs=untyped("predicted", "pred", "y")))
    assert teacher.metadata.onnx_signature.output_name == "y"


def test_of_two_heads_the_user_must_choose(path, command, tmp_path):
    after = [node("MatMul", ["features", "other"], ["kind"]), node("Sigmoid", ["kind"], ["tags"])]
    save_model(
        path, after=after, outputs=untyped("logits", "tags", "maps"), other=WIDE_HEAD[:, 5:8]
    )
    refusal = command("optimize", path, "--out", tmp_path / "out", status=1).err
    assert "the output 'logits' [4] or 'tags' [3]. Pass --output-name" in refusal
    assert_same(scores_of(load(path, "1")), own := own_outputs(path, output=1))
    options = (
        "--preprocessing",
        "imagenet-squash",
        "--output-name",
        "tags",
        "--out",
        tmp_path / "out",
    )
    assert "from the output 'tags'" in command("optimize", path, *options).out
    assert_same(served_from(tmp_path / "out"), own)
    with pytest.raises(DfbnetError, match=r"no output 'tag'; its outputs are 'logits' \[4\], "):
        load(path, "tag")
    with pytest.raises(DfbnetError, match="no score for each class"):
        load(path, "maps")


def test_a_head_is_not_taken_for_its_sigmoid_alone(path):
    after = [node("Identity", ["logits"], ["output"]), node("MatMul", ["features", "other"], ["z"])]
    after.append(node("Sigmoid", ["z"], ["blurred"]))
    save_model(path, after=after, outputs=untyped("output", "blurred"), other=WIDE_HEAD[:, 5:6])
    assert "'blurred' [1] or 'output' [4]. Pass --output-name" in load(path).questions[-1].text


@pytest.mark.parametrize("order", [("logits", "y"), ("y", "logits")], ids=" ".join)
@pytest.mark.parametrize(("last", "kind"), [("Softmax", "one-label"), ("Sigmoid", "multi-label")])
def test_logits_and_their_probabilities_are_no_tie(order, last, kind, path):
    teacher = load(save_model(path, after=[node(last, ["logits"], ["y"])], outputs=untyped(*order)))
    assert [item for item in teacher.questions if not item.is_about_preprocessing] == []
    assert (teacher.metadata.onnx_signature.output_name, teacher.metadata.task.kind) == ("y", kind)


class FeaturesFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 4, bias=False)
        self.head.weight.data = torch.tensor(HEAD[:3].T)

    def forward(self, images):
        features = images.mean(dim=(2, 3))
        return features, self.head(features)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["module", "script", "program"])
def test_nor_are_they_in_pytorch(form, tmp_path):
    network, batch = FeaturesFirst().eval(), torch.tensor(NORMALISED)
    options, file = PreprocessingOptions(16, squash=True), tmp_path / "m.pt2"
    if form == "script":
        torch.jit.trace(network, batch[:1]).save(file)
    elif form == "program":
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(network, (batch,), dynamic_shapes=shapes), file)
    for asked, place in ((None, 1), ("0", 0)):
        if form == "module":
            model = describe_module(network, options, asked)
        else:
            model = load_model(ModelRequest(str(file), preprocessing=options, output=asked))
        assert_same(scores_of(Teacher(model)), network(batch)[place].softmax(1).detach().numpy())
        assert "--output-name" in model.notes[0]


class Named(FeaturesFirst):
    def forward(self, images):
        features = images.mean(dim=(2, 3))
        return {"body": features, "top": self.head(features)}


@pytest.mark.filterwarnings("ignore")
def test_a_script_that_returns_a_dictionary(tmp_path):
    torch.jit.script(network := Named()).save(file := tmp_path / "m.pt")
    model = load_model(ModelRequest(str(file), preprocessing=PreprocessingOptions(16, squash=True)))
    own = network(torch.tensor(NORMALISED))["top"].softmax(1).detach().numpy()
    assert_same(scores_of(Teacher(model)), own)
    assert "from the output 'top'" in model.notes[0]
