"""What a file says of itself, in its metadata or beside it, is how it is served."""

import json
import re

import numpy as np
import pytest
import torch
import yaml
from onnx_models import (
    HEAD,
    IMAGES,
    KERNEL,
    NAMES,
    SOFTMAX,
    images,
    own_outputs,
    save_model,
    scores_of,
)
from PIL import Image
from torch import nn
from torchvision import transforms

from dfbnet.engines import DfbnetError
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.loading import load_model
from dfbnet.models.loaders.named_preprocessing import IMAGENET
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions
from dfbnet.models.loaders.pretrained import ModelRequest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ANY_SIZE = images("n", 3, "h", "w")
YOLO = {"author": "Ultralytics", "task": "classify", "names": dict(enumerate(NAMES))}


def assert_served(path, expected, **options):
    teacher = Teacher(
        load_model(ModelRequest(str(path), preprocessing=PreprocessingOptions(**options)))
    )
    np.testing.assert_allclose(scores_of(teacher), expected, atol=1e-4)
    return teacher.metadata


def as_ultralytics_prepares(height, width):
    resize = transforms.Resize(height if height == width else (height, width))
    steps = [resize, transforms.CenterCrop((height, width)), transforms.ToTensor()]
    return torch.stack([transforms.Compose(steps)(image) for image in IMAGES])


@pytest.mark.parametrize("sides", [[24, 24], [16, 40]])
@pytest.mark.parametrize("form", ["dynamic", "fixed", "converted"])
def test_ultralytics_in_onnx(form, sides, tmp_path):
    metadata = YOLO | {"imgsz": sides}
    if form == "converted":
        (tmp_path / "metadata.yaml").write_text(yaml.safe_dump(metadata))
        metadata = {"converter": "tf2onnx"}
    source = images(1, 3, *sides) if form == "fixed" else ANY_SIZE
    path = save_model(tmp_path / "best.onnx", source=source, after=[SOFTMAX], metadata=metadata)
    described = assert_served(path, own_outputs(path, as_ultralytics_prepares(*sides).numpy()))
    assert described.labels == NAMES
    assert not Teacher(load_model(ModelRequest(str(path)))).questions


def test_ultralytics_in_torchscript(tmp_path):
    layers = [
        nn.Conv2d(3, 6, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(6, 12),
    ]
    network, batch = nn.Sequential(*layers, nn.Softmax(1)).eval(), as_ultralytics_prepares(24, 24)
    network[0].weight.data = torch.tensor(KERNEL)
    # Its ids become text, in which 10 would come before 2.
    metadata = YOLO | {"imgsz": [24, 24], "names": {n: f"class {n}" for n in range(12)}}
    path = tmp_path / "best.torchscript"
    torch.jit.trace(network, batch[:1]).save(
        path, _extra_files={"config.txt": json.dumps(metadata)}
    )
    described = assert_served(path, network(batch).detach())
    assert described.labels == tuple(metadata["names"].values())


def test_options_override_the_file(tmp_path):
    metadata = YOLO | {"imgsz": [24, 24]}
    path = save_model(tmp_path / "m.onnx", source=ANY_SIZE, after=[SOFTMAX], metadata=metadata)
    assert_served(path, own_outputs(path, as_ultralytics_prepares(32, 32).numpy()), size=32)


def test_yolov5_has_names_and_imagenets_levels(tmp_path):
    metadata = {"stride": 32, "names": YOLO["names"]}
    path = save_model(tmp_path / "m.onnx", after=[SOFTMAX], metadata=metadata)
    batch = transforms.Normalize(**IMAGENET)(as_ultralytics_prepares(16, 16))
    assert assert_served(path, own_outputs(path, batch.numpy())).labels == NAMES


def test_a_detector_is_refused(tmp_path):
    path = save_model(tmp_path / "m.onnx", metadata=YOLO | {"task": "detect"})
    with pytest.raises(DfbnetError, match="for the task 'detect'"):
        load_model(ModelRequest(str(path)))


@pytest.mark.parametrize(
    ("order", "span", "lowest", "highest"),
    [
        ("Bgr8", "NominalRange_0_255", 0, 255),
        ("Rgb8", "Normalized_0_1", 0, 1),
        ("bgr8", "normalized_1_1", -1, 1),
        ("Rgb8", "NominalRange_16_235", 16, 235),
    ],
)
def test_custom_vision(order, span, lowest, highest, tmp_path):
    metadata = {"Image.BitmapPixelFormat": order, "Image.NominalPixelRange": span}
    metadata["CustomVision.Preprocess.ResizeMethod"] = "Stretch"
    options = {"after": [SOFTMAX], "metadata": metadata, "kernel": KERNEL / highest}
    path = save_model(tmp_path / "model.onnx", source=images(1, 3, 16, 16), **options)
    (tmp_path / "labels.txt").write_bytes("\r\n".join(NAMES).encode("utf-8-sig"))
    pixels = np.stack([image.resize((16, 16), Image.BILINEAR) for image in IMAGES]).astype("f")
    batch = (lowest + pixels / 255 * (highest - lowest)).transpose(0, 3, 1, 2)
    own = own_outputs(path, batch[:, ::-1] if order.lower() == "bgr8" else batch)
    assert assert_served(path, own).labels == NAMES


def test_labels_that_cannot_be_read_ask_for_others(tmp_path):
    path = save_model(tmp_path / "m.onnx", metadata=YOLO | {"names": {0: "oak", 2: "elm"}})
    model = load_model(ModelRequest(str(path)))
    (question,) = Teacher(model).questions
    assert re.search(r"the 'names' in .* none has the id 1\. Pass --labels", question.text)
    assert Teacher(model, labels=NAMES).metadata.labels == NAMES


def test_a_grey_ultralytics_model(tmp_path):
    metadata = YOLO | {"imgsz": [16, 16], "channels": 1}
    options = {"kernel": KERNEL[:, :1], "metadata": metadata}
    path = save_model(tmp_path / "m.onnx", source=images("n", "c", "h", "w"), **options)
    assert load_model(ModelRequest(str(path))).preprocessing.shape == (16, 16, 1)


def test_what_only_looks_like_a_description_is_passed_over(tmp_path):
    options = {"head": HEAD[:, :2], "metadata": {"classes": 2}}
    (tmp_path / "config.json").write_text("// Another program's")
    teacher = Teacher(load_model(ModelRequest(str(save_model(tmp_path / "m.onnx", **options)))))
    assert teacher.metadata.labels == ("0", "1")
    assert "config.json lies beside the model, but cannot be read" in teacher.questions[-1].text
