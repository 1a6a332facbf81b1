"""Good, bad and abandoned requests, and the answer that each must get."""

import base64
import io
import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dfbnet.engines import Classifier, Prediction
from dfbnet.engines.runtime.thresholds import format_thresholds, leaving_at
from support.raw_http import Reply, post

_IMAGES = 100
_JSON = "Content-Type: application/json"
_FORM = "Content-Type: multipart/form-data; boundary=edge"


@dataclass(frozen=True)
class Case:
    request: bytes
    # In order. None stands for a request that must get a 4xx.
    answers: list[Prediction] | None
    # The client leaves as soon as it has sent `request`, which may be only a part.
    abandoned: bool = False

    def is_met_by(self, reply: Reply) -> bool:
        if self.answers is None or reply.status != 200:
            return self.answers is None and 400 <= reply.status < 500
        document = json.loads(reply.body)
        given = document.get("results", [document])
        return len(given) == len(self.answers) and all(
            item.get("exit") == answer.exit
            and abs(item["confidence"] - answer.confidence) < 1e-3
            and abs(answer.probabilities[item["class_id"]] - answer.confidence) < 1e-3
            for item, answer in zip(given, self.answers, strict=True)
        )


class MixedTraffic:
    """Each image has scores of its own at each exit, so a misrouted answer is detected."""

    def __init__(self, bundle: Path) -> None:
        self._random = random.Random(0)
        self.images = [_blotches(seed) for seed in range(_IMAGES)]
        with Classifier.load(bundle, fixed_thresholds=True) as classifier:
            exits = len(classifier.thresholds)
            self._known = {
                format_thresholds(thresholds): classifier.classify(self.images, thresholds)
                for thresholds in (leaving_at(index, exits) for index in range(exits))
            }

    def draw(self) -> Case:
        return self.good() if self._random.random() < 0.9 else self._bad()

    def good(self) -> Case:
        thresholds = self._random.choice(list(self._known))
        form = self._random.choices(["raw", "json", "multipart", "batch"], [10, 4, 4, 1])[0]
        rows = self._random.sample(range(_IMAGES), 3 if form == "batch" else 1)
        image, target = self.images[rows[0]], f"/classify?thresholds={thresholds}"
        texts = [base64.b64encode(self.images[row]).decode() for row in rows]
        if form == "raw":
            request = post(target, image)
        elif form == "json":
            request = post(target, json.dumps({"image": texts[0]}).encode(), _JSON)
        elif form == "multipart":
            part = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
            request = post(target, part + image + b"\r\n--edge--\r\n", _FORM)
        else:
            body = json.dumps({"images": texts, "thresholds": thresholds})
            request = post("/classify/batch", body.encode(), _JSON)
        return Case(request, [self._known[thresholds][row] for row in rows])

    def _bad(self) -> Case:
        image, whole = self._random.choice(self.images), self.good().request
        return self._random.choice(
            [
                Case(post("/classify", b""), None),
                Case(post("/classify", image[: len(image) // 2]), None),
                Case(post("/classify", self._random.randbytes(500)), None),
                Case(post("/classify?thresholds=7", image), None),
                Case(post("/classify", b'{"image": "%%%', _JSON), None),
                Case(post("/classify", b'{"image": "%%%"}', _JSON), None),
                Case(post("/classify", b"[" * 2000, _JSON), None),
                Case(post("/classify", b"--edge\r\nnonsense", _FORM), None),
                *[Case(whole, None, abandoned=True), Case(whole[:-50], None, abandoned=True)] * 2,
            ]
        )


def _blotches(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((32, 32)).save(file, "PNG")
    return file.getvalue()
