"""A small job for the optimiser: images of three colours, and networks that tell them apart."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from dfbnet.engines import Classifier
from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.models.networks.network import Normalise

PREPROCESSING = {"size": 32, "resize": 32, "mean": (0.5,) * 3, "std": (0.25,) * 3}
PREPROCESSING_OPTIONS = (
    "--size",
    32,
    "--resize",
    32,
    "--mean",
    0.5,
    0.5,
    0.5,
    "--std",
    0.25,
    0.25,
    0.25,
)
# All that these networks do not say of themselves.
STATED, OPTIONS = PREPROCESSING | {"one_label": True}, (*PREPROCESSING_OPTIONS, "--one-label")


def draw_photos():
    """Noisy images that are mostly red, green or blue, in rotation."""
    random = np.random.default_rng(0)
    pixels = random.integers(0, 120, (300, 32, 32, 3), np.uint8)
    tint = random.integers(60, 130, (300, 1, 1), np.uint8)
    pixels[np.arange(300), :, :, np.arange(300) % 3] += tint
    return pixels


def normalised(photos):
    return Normalise(Preprocessing(**PREPROCESSING))(torch.from_numpy(photos))


def convolutional(depth, classes, seed):
    """With random weights. Its layers do equal work, so it can be cut at a third and two thirds."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 12, 2, 2), nn.ReLU()]
    for _ in range(depth - 1):
        layers += [nn.Conv2d(12, 12, 1), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, classes, bias=False)]
    return nn.Sequential(*layers, *head).eval()


@torch.no_grad()
def fit_to_the_colours(classifier, features):
    gram = features.T @ features + 1e-2 * torch.eye(features.shape[1])
    classifier.weight.copy_(gram.inverse().mm(features.T).mm(6 * torch.eye(3).repeat(100, 1)).T)
    if classifier.bias is not None:
        classifier.bias.zero_()


def outputs_of(rows, asked=None):
    """Made-up outputs of a network. `asked` notes how far into the sample each call reads."""

    def outputs(numbers):
        if asked is not None:
            asked.append(max(numbers) + 1)
        return iter(rows[list(numbers)].split(50))

    return outputs


def save_program(network, path):
    example, shapes = (torch.zeros(2, 3, 32, 32),), ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(network, example, dynamic_shapes=shapes), path)
    return str(path)


def assert_full_model_is(network, bundle, photos):
    with Classifier.load(bundle, main_only=True) as classifier:
        served = [answer.probabilities for answer in classifier.classify(photos[:30])]
    expected = network(normalised(photos[:30])).softmax(dim=1).detach()
    np.testing.assert_allclose(served, expected, atol=1e-4)


@dataclass
class GivenCosts:
    """Each body's cost by a word of its name, so that no test depends on the machine's load."""

    by_word: dict = field(default_factory=dict)
    first_exit: float = 0.2

    def of_body(self, profile, graph):
        return next((share for word, share in self.by_word.items() if word in graph.name), 9.0)

    def of_exits(self, cascade, planned):
        early = self.first_exit + np.linspace(0, 0.2, cascade.bundle.manifest.exits - 1)
        return Costs(np.array([*early, 1.4, 1.4]), main_ms=1)

    def in_service(self, cascade, costs, outcomes, int8):
        return replace(costs, int8_ms=int8 and 0.5)
