"""The contract of every back end: on the CPU, on the stand-in, and on a GPU if there is one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dfbnet.engines import BackendError, Classifier
from dfbnet.engines.backends.devices.discovery import find_gpu, open_driver
from dfbnet.engines.backends.selection import BACKENDS, no_gpu_reason, unusable_reason
from dfbnet.engines.model import Model
from helpers import MAX_BATCH, forcing, reference_answer
from standin import DRIVER_LIBRARIES

TARGETS = [
    (backend, place, precision)
    for place in ("cpu", *DRIVER_LIBRARIES, "gpu")
    for backend in BACKENDS
    for precision in ("fp32", "fp16")
    if (backend, place) != ("tensorrt", "cpu")
]


@pytest.fixture(params=TARGETS, ids="-".join)
def model(request, bundle_in):
    backend, place, precision = request.param
    if place == "gpu" and no_gpu_reason():
        pytest.skip("needs a GPU")
    if place == "gpu" and (reason := unusable_reason(backend, find_gpu(open_driver(), 0))):
        pytest.skip(f"cannot use the GPU: {reason}")
    if place in DRIVER_LIBRARIES:
        request.getfixturevalue("stand_in")(place)
    with Model.load(
        bundle_in[precision], backend=backend, device="cpu" if place == "cpu" else 0
    ) as model:
        assert model.backend == backend
        yield model


def assert_matches(model, prediction, expected):
    exit_number, fused, probabilities = expected
    assert (prediction.exit, prediction.fused) == (exit_number, fused)
    assert prediction.probabilities.dtype == np.float32
    tolerance = model.bundle.manifest.tolerance
    np.testing.assert_allclose(prediction.probabilities, probabilities, atol=tolerance)


def test_each_row_gets_pytorchs_answer_at_its_own_thresholds(model, pixels, scores):
    random = np.random.default_rng(0)
    for count in (1, 2, 3, MAX_BATCH - 1, MAX_BATCH, MAX_BATCH + 1, len(pixels)):
        thresholds = [forcing(outcome) for outcome in random.integers(0, 4, count)]
        for index, row in enumerate(model.chain.complete(pixels[:count], thresholds)):
            expected = reference_answer(scores[:, index], thresholds[index])
            assert_matches(model, model.predict(row), expected)


def test_batch_mates_change_scores_by_rounding_only(model, pixels):
    classifier = Classifier(model)
    allowed = {"fp32": 1e-4, "fp16": 1e-2}[model.bundle.manifest.precision]
    for image, shared in zip(pixels, classifier.classify(pixels[:11], forcing(3)), strict=False):
        (alone,) = classifier.classify([image], forcing(3))
        np.testing.assert_allclose(alone.probabilities, shared.probabilities, atol=allowed)


def test_the_full_model_alone_gives_the_last_exit(model, pixels, scores):
    with Classifier(model.load_full_model()) as full:
        for index, prediction in enumerate(full.classify(pixels[:11])):
            assert_matches(model, prediction, (3, False, scores[2, index]))


def test_threads_share_a_classifier(model, pixels, scores):
    classifier = Classifier(model)

    def ask(index):
        return classifier.classify([pixels[index]], forcing(index % 4))[0]

    with ThreadPoolExecutor(6) as threads:
        for index, prediction in enumerate(threads.map(ask, range(len(pixels)))):
            assert_matches(
                model, prediction, reference_answer(scores[:, index], forcing(index % 4))
            )


def test_a_closed_classifier_says_so(model, pixels):
    with Classifier(model) as classifier:
        pass
    with pytest.raises(BackendError, match="closed"):
        classifier.classify(pixels[:1])
