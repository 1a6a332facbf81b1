"""Models with raw outputs, in each form that `optimize` takes, and the rules on them."""

import numpy as np
import pytest
import timm
import torch
import transformers
from onnx_models import FLOAT, HEAD, IMAGES, NORMALISED, node, save_model, tensor, untyped
from torch import nn

from dfbnet.engines import Classifier, DfbnetError
from dfbnet.engines.bundle.task_spec import RawOutput
from dfbnet.engines.cli.settings import validated
from dfbnet.engines.learning.messages import check_learnable
from dfbnet.export import optimize
from dfbnet.export.exporter import export_bundle
from dfbnet.export.optimizer.filter_choice import as_typed, filter_task, request_for
from dfbnet.export.optimizer.forks import tapped_model
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.summary import summarise_optimize
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.raw_outputs import RawChoice, RawRequest, choose_raw

STATED = {"preprocessing": "imagenet-squash", "size": 16}
BATCH = torch.from_numpy(NORMALISED)
NAMES = ("aesthetic", "watermark", "embedding", "maps")


class Scorer(nn.Module):
    """Its outputs have each usual shape, and one is a probability."""

    def __init__(self, as_tuple=False):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self._as_tuple = nn.Conv2d(3, 7, 4, 4), as_tuple
        self.aesthetic = nn.Sequential(nn.Linear(7, 3), nn.ReLU(), nn.Linear(3, 1))
        self.watermark = nn.Sequential(nn.Linear(7, 2), nn.Tanh(), nn.Linear(2, 1))
        self.eval().requires_grad_(False)

    def forward(self, images):
        embedding = (maps := self.trunk(images)).mean(dim=(2, 3))
        watermark = self.watermark(embedding).sigmoid()[:, 0]
        outputs = 500 * self.aesthetic(embedding), watermark, embedding, maps
        return outputs if self._as_tuple else dict(zip(NAMES, outputs, strict=True))


def as_onnx(path, batch=None):
    axes = None if batch else {name: {0: "n"} for name in ("image", *NAMES)}
    names = {"input_names": ["image"], "output_names": [*NAMES], "dynamic_axes": axes}
    torch.onnx.export(Scorer(as_tuple=True), (BATCH[: batch or 2],), path, dynamo=False, **names)
    return str(path)


def as_program(path, shapes=None):
    torch.export.save(torch.export.export(Scorer(), (BATCH[:2],), dynamic_shapes=shapes), path)
    return str(path)


def as_script(path):
    torch.jit.trace(Scorer(), BATCH[:1], strict=False).save(path)
    return str(path)


FORMS = {
    "module": lambda _: Scorer(),
    "onnx": lambda folder: as_onnx(folder / "scorer.onnx"),
    "onnx for one image": lambda folder: as_onnx(folder / "scorer.onnx", batch=1),
    "pt2": lambda folder: as_program(folder / "s.pt2", ({0: torch.export.Dim.DYNAMIC},)),
    "pt2 for two images": lambda folder: as_program(folder / "s.pt2"),
    "torchscript": lambda folder: as_script(folder / "s.pt"),
}


def load(model, **options):
    given = {"model": model, "data": None, "out": "unused"} | STATED | options
    return Teacher.load(validated(OptimizerSettings, given), None)


def own_rows(*names):
    outputs = Scorer()(BATCH)
    return torch.cat([outputs[name].reshape(len(BATCH), -1) for name in names], dim=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_its_scores_and_what_is_asked_for_as_they_are(form, tmp_path):
    teacher = load(FORMS[form](tmp_path), keep_if="watermark<0.8", also_return="embedding")
    assert [(item.name, item.size) for item in teacher.task.spec.outputs] == [
        ("aesthetic", 1),
        ("watermark", 1),
        ("embedding", 7),
    ]
    served = teacher.task.scores(teacher.network(BATCH))
    np.testing.assert_allclose(served, own_rows(*NAMES[:3]), rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", ["module", "onnx"])
def test_exits_learn_the_embedding_that_all_heads_read(form, tmp_path):
    teacher = load(FORMS[form](tmp_path), keep_if="watermark<0.8")
    scores, embedding = tapped_model(teacher, []).parts(BATCH)
    assert scores.shape[1] == 2
    np.testing.assert_allclose(embedding, own_rows("embedding"), atol=1e-5)


def test_labels_name_the_scores_of_a_tuple():
    teacher = load(
        Scorer(as_tuple=True), labels=["rating", "mark"], keep_if=["mark<1", "output_0>2"]
    )
    assert as_typed(teacher.task.spec) == ["mark<1.0", "rating>2.0"]


def test_labels_may_be_a_word():
    teacher = load(Scorer(), labels="numbers", keep_if="1<0.5")
    assert [*teacher.task.spec.columns] == ["0", "1"]


def test_a_regression_model_of_transformers_names_its_scores(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
    config = transformers.ViTConfig(
        **sizes, intermediate_size=8, problem_type="regression", id2label={0: "age", 1: "blur"}
    )
    (network := transformers.ViTForImageClassification(config).eval()).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=16).save_pretrained(tmp_path)
    teacher = load(str(tmp_path), keep_if=["age>18", "logits[1]<2"])
    assert as_typed(teacher.task.spec) == ["age>18.0", "blur<2.0"]
    np.testing.assert_allclose(teacher.network(BATCH), network(BATCH).logits.detach(), atol=1e-5)
    for options in ({}, {"one_label": True}):
        with pytest.raises(DfbnetError, match=r"regression model .* --keep-if RULE or --raw"):
            load(str(tmp_path), **options)


def test_one_number_of_a_timm_model_gets_no_sigmoid():
    network = timm.create_model("test_resnet", num_classes=1).eval()
    teacher = load(network, labels=["aesthetic"], keep_if="aesthetic>5.5")
    served = teacher.task.scores(teacher.network(BATCH))
    np.testing.assert_allclose(served, network(BATCH).detach(), atol=1e-5)


def test_a_rating_out_of_ten_stays_one_and_a_class_id_is_left_out(tmp_path):
    after = [node("Sigmoid", ["logits"], ["p"]), node("Mul", ["p", "ten"], ["rating"])]
    after.append(node("ArgMax", ["features"], ["id"], axis=1))
    outputs = [tensor("rating", FLOAT, None), *untyped("id")]
    weights = {"head": HEAD[:, :1], "ten": np.float32(10)}
    path = str(save_model(tmp_path / "m.onnx", after=after, outputs=outputs, **weights))
    teacher = load(path, raw=True)
    assert teacher.network(BATCH).max() > 1
    assert "its outputs id hold no floats" in teacher.model.notes[0]
    with pytest.raises(DfbnetError, match=r"'id' .* holds no floats"):
        load(path, keep_if="id>2")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"keep_if": "aesthetic"}, "Put it in quotes"),
        ({"keep_if": "aesthetic>=5"}, "compares strictly"),
        ({"keep_if": "aesthetic>5,5"}, "needs a number"),
        ({"keep_if": "aesthetic>nan"}, "needs a number"),
        ({"keep_if": "3<aesthetic<5"}, "takes one comparison"),
        (
            {"keep_if": "aestetic>5"},
            "names no output .* 'aesthetic', 'watermark', 'embedding' .7 n",
        ),
        ({"keep_if": "embedding>0"}, r"write embedding\[0\] to embedding\[6\]"),
        ({"keep_if": "embedding[7]>0"}, r"write embedding\[0\] to embedding\[6\]"),
        ({"keep_if": ["aesthetic>5", "aesthetic<5"]}, "both above 5 and below 5"),
        ({"keep_if": "aesthetic>5", "also_return": "emb"}, "--also-return emb names no output"),
        ({"keep_if": "a>5", "labels": ["a"]}, "each of the model's 2 scores"),
        ({"keep_if": "a>5", "labels": ["a", "a"]}, "the same name"),
        ({"keep_if": "aesthetic>5", "flag": "a"}, "--flag is for a classifier"),
        ({"raw": True, "accept_above": 0.8}, "--accept-above is for a classifier"),
        ({"raw": True, "min_recall": 0.9}, "--min-recall is for"),
    ],
)
def test_a_rule_that_cannot_be_is_refused(options, problem):
    with pytest.raises(DfbnetError, match=problem):
        load(Scorer(), **options)


def test_rules_have_one_form_however_they_are_typed():
    choice = RawChoice((RawOutput(name="nsfw score"), RawOutput(name="p", size=3)))
    typed = [" p[2] < 1e-3 ", "nsfw score>-2", "p[2]<0.001", "nsfw score[0] < +4"]
    task = filter_task(choice, typed, (), None, ())
    assert as_typed(task) == ["nsfw score<4.0", "nsfw score>-2.0", "p[2]<0.001"]
    assert filter_task(choice, as_typed(task)[::-1], (), None, ()) == task


def test_a_stored_rule_is_read_again_whatever_its_output_is_called():
    choice = RawChoice((RawOutput(name="logits", size=2),))
    task = filter_task(choice, ["logits[0]<0"], (), ["<18", ">60"], ())
    assert filter_task(RawChoice(task.outputs), as_typed(task), (), None, ()) == task


def test_labels_name_the_one_output_that_can_be_the_scores():
    def task_for(shapes, returned=()):
        choice = choose_raw("m", shapes, request_for(["b<1"], returned))
        return filter_task(choice, ["b<1"], returned, ["a", "b"], ())

    shapes = {"embedding": (768,), "scores": (2,)}
    assert [*task_for(shapes).columns] == ["a", "b"]
    assert [*task_for(shapes, ["embedding"]).columns] == ["embedding", "a", "b"]
    with pytest.raises(DfbnetError, match=r"b names no output .* such as quality\[0\]"):
        task_for({"quality": (2,), "safety": (2,)})


def test_a_librarys_module_may_have_any_outputs():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
    config = transformers.CLIPVisionConfig(**sizes, patch_size=8, projection_dim=5)
    network = transformers.CLIPVisionModelWithProjection(config).eval()
    teacher = load(network, raw=True, also_return="image_embeds")
    own = network(BATCH).image_embeds.detach()
    np.testing.assert_allclose(teacher.network(BATCH), own, atol=1e-5)


def test_the_full_model_of_a_filter_is_never_quantised(filter_folder, tmp_path):
    with pytest.raises(DfbnetError, match="would not give its own raw outputs"):
        export_bundle(filter_folder / "filter.safetensors", tmp_path, "int8", data=tmp_path)


def test_outputs_past_the_limit_are_refused_unless_they_are_left_out():
    shapes = {"score": (), "tokens": (197, 768)}
    with pytest.raises(DfbnetError, match=r"at most 16,384 .* --also-return"):
        choose_raw("m", shapes, RawRequest())
    assert choose_raw("m", shapes, RawRequest(frozenset(["score"]))).names == ["score"]


@pytest.mark.slow
def test_with_no_rule_the_model_is_served_as_it_is_and_a_rule_can_come_later(tmp_path):
    result = optimize(Scorer(), None, tmp_path / "raw", raw=True, device="cpu", **STATED)
    assert "every image needs the model's own outputs" in summarise_optimize(result)
    with Classifier.load(result.bundle) as classifier:
        answers, manifest = classifier.classify(IMAGES), classifier._model.bundle.manifest
    rows = [np.hstack([*item.outputs.values()]) for item in answers]
    np.testing.assert_allclose(rows, own_rows(*NAMES), rtol=1e-4, atol=1e-4)
    assert all(item.kept for item in answers)
    with pytest.raises(DfbnetError, match="can learn no exits"):
        check_learnable(manifest)

    ruled = optimize(result.bundle, None, tmp_path / "ruled", keep_if="maps[3]>0", device="cpu")
    assert as_typed(load(str(ruled.bundle)).task.spec) == ["maps[3]>0.0"]
    with pytest.raises(DfbnetError, match="has no classes"):
        load(str(ruled.bundle), one_label=True)


def test_a_classifiers_bundle_has_no_raw_outputs(bundle):
    with pytest.raises(DfbnetError, match="name the model itself"):
        load(str(bundle), raw=True)
