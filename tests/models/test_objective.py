"""The loss that training minimises, against a plain per-image reference."""

import pytest
import torch
from torch.nn import functional

from dfbnet.models.networks.builder import build_network
from dfbnet.models.training.objective import Objective, distillation_loss
from dfbnet.models.training.presets.catalogue import PRESETS
from helpers import PREPROCESSING
from networks import TINY


@pytest.mark.parametrize(("share", "hard"), [(1, 12), (1 / 3, 4), (0.01, 2)])
def test_only_the_hardest_images_reach_the_deep_exits(share, hard):
    torch.manual_seed(0)
    network = build_network(TINY, 4, PREPROCESSING).eval()
    pixels, classes = 255 * torch.rand(12, *PREPROCESSING.shape), torch.randint(4, (12,))
    changes = {"hard_share": share, "label_smoothing": 0, "distillation": 0.25}
    preset = PRESETS["cifar10"].model_copy(update=changes)

    *branches, full = network(pixels)
    first = functional.cross_entropy(branches[0], classes, reduction="none")
    expected = first[first.argsort()[:-hard]].sum()
    for row in first.argsort()[-hard:, None]:
        expected += functional.cross_entropy(full[row], classes[row])
        for branch in branches:
            expected += 0.75 * functional.cross_entropy(branch[row], classes[row])
            expected += 0.25 * distillation_loss(branch[row], full[row])

    sizes = []
    network.stages[1].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    loss = Objective(network, preset.phases[0], preset)(pixels, classes)
    torch.testing.assert_close(loss, expected / 12)
    assert sizes == [hard]
