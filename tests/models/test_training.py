import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from dfbnet.engines import DfbnetError
from dfbnet.engines.calibration.uncertified import most_permissive_shared
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.images.digests import is_among, seen_images
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.dataset import load_dataset
from dfbnet.models.networks.builder import build_network
from dfbnet.models.training import run as training
from dfbnet.models.training.augment import augment
from dfbnet.models.training.presets.catalogue import PRESETS
from dfbnet.models.training.presets.preset import Augmentation, Phase
from dfbnet.models.training.resume import ResumeFile
from dfbnet.models.training.temperatures import fit_temperatures
from dfbnet.models.training.trainer import Hardware
from helpers import PREPROCESSING, run
from networks import TINY, reference_scores

TWO_PHASES = (
    Phase(trains="main stream", epochs=2, learning_rate=0.05),
    Phase(trains="all exits", epochs=4, learning_rate=0.05),
)


def preset(**changes):
    small = {"architecture": TINY, "preprocessing": PREPROCESSING, "batch_size": 12}
    return PRESETS["cifar10"].model_copy(update={**small, "phases": TWO_PHASES, **changes})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noisy red, green and blue images, in train/, with the usual litter."""
    root, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (root / "train" / name).mkdir(parents=True)
        for number in range(30):
            image = random.integers(0, 120, (12, 12, 3), np.uint8)
            image[..., channel] += 130
            Image.fromarray(image).save(root / "train" / name / f"{number}.png")
    (root / "train" / "red" / "broken.png").write_bytes(b"oops")
    return root


@pytest.mark.parametrize("optimiser", ["sgd", "muon"])
def test_every_exit_learns_and_a_killed_run_resumes_exactly(optimiser, data, tmp_path, monkeypatch):
    chosen = preset(optimiser=optimiser)
    whole, broken = tmp_path / "whole.safetensors", tmp_path / "broken.safetensors"
    training.train(chosen, data, whole)
    trained = Checkpoint.load(whole)
    assert trained.description.labels == ("blue", "green", "red")
    assert accuracies(whole, data).min() > 0.95

    save = ResumeFile.save

    def save_and_die(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ResumeFile, "save", save_and_die)
        for _ in range(chosen.epochs):
            with pytest.raises(KeyboardInterrupt):
                training.train(chosen, data, broken, resume=True)
    with pytest.raises(DfbnetError, match="pass --resume"):
        training.train(chosen, data, broken)
    with pytest.raises(DfbnetError, match="different settings"):
        training.train(chosen.with_epochs(9), data, broken, resume=True)
    training.train(chosen, data, broken, resume=True)
    resumed = Checkpoint.load(broken).network
    torch.testing.assert_close(resumed.state_dict(), trained.network.state_dict())
    assert sorted(tmp_path.iterdir()) == [broken, whole]


def accuracies(path, data):
    images = load_dataset(data, PREPROCESSING)
    scores = reference_scores(
        Checkpoint.load(path).network, images.images[range(len(images))].numpy()
    )
    return (scores.argmax(axis=2) == images.classes.numpy()).mean(axis=1)


@pytest.mark.slow
def test_workers_change_nothing_and_mixed_precision_learns(data, tmp_path):
    states = []
    for hardware in (Hardware(), Hardware(decoders=2), Hardware(mixed_precision=True)):
        training.train(preset(), data, tmp_path / "model.safetensors", hardware=hardware)
        states.append(Checkpoint.load(tmp_path / "model.safetensors").network.state_dict())
    torch.testing.assert_close(states[0], states[1])
    assert not torch.equal(states[0]["stages.0.0.0.weight"], states[2]["stages.0.0.0.weight"])
    assert accuracies(tmp_path / "model.safetensors", data).min() > 0.95


TWO_PROCESSES = """
import os, sys, torch
from dfbnet.cli import main
from dfbnet.models.training.trainer import Trainer

fit = Trainer.fit
def fit_and_tell(self, progress):
    fit(self, progress)
    torch.save(list(self.network.parameters()), f"{sys.argv[0]}.{os.environ['RANK']}")
Trainer.fit = fit_and_tell
main()
"""
OWN_PRESET = """
base = "cifar10"
batch_size = 12
hard_share = 0.5
phases = [
    {trains = "main stream", epochs = 2, learning_rate = 0.05},
    {trains = "all exits", epochs = 4, learning_rate = 0.05},
    {trains = "branches", epochs = 1, learning_rate = 0.01},
]
preprocessing.size = 12
architecture.groups = [{channels = 8, blocks = 1}]
architecture.branches = [{after_groups = 0, groups = [{channels = 8, blocks = 1}]}]
"""


@pytest.mark.slow
def test_two_processes_train_one_network(data, tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "own.toml").write_text(OWN_PRESET)
    (tmp_path / "train.py").write_text(TWO_PROCESSES)
    done = run(
        *("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2),
        *(tmp_path / "train.py", "train", "--preset", tmp_path / "own.toml"),
        *("--data", data, "--out", tmp_path / "model.safetensors"),
    )
    assert done.stderr.count("Training on 2 x") == done.stdout.count("Wrote") == 1
    first, second = (torch.load(tmp_path / f"train.py.{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0, check_device=False)
    assert accuracies(tmp_path / "model.safetensors", data).min() > 0.95


def test_the_first_phase_leaves_the_branches_alone(data, tmp_path):
    training.train(preset(phases=TWO_PHASES[:1]), data, tmp_path / "full.safetensors")
    after = Checkpoint.load(tmp_path / "full.safetensors").network.state_dict()
    torch.manual_seed(0)
    before = build_network(TINY, 3, PREPROCESSING).state_dict()
    unchanged = {k for k, v in before.items() if v.ndim == 4 and torch.equal(v, after[k])}
    assert unchanged == {k for k, v in before.items() if v.ndim == 4 and k.startswith("heads")}


@pytest.mark.slow
def test_a_phase_for_the_branches_leaves_the_full_model_alone(data, tmp_path):
    refining = Phase(trains="branches", epochs=1, learning_rate=0.05)
    states = []
    for phases in (TWO_PHASES[1:], (*TWO_PHASES[1:], refining)):
        training.train(preset(phases=phases), data, tmp_path / "model.safetensors")
        states.append(Checkpoint.load(tmp_path / "model.safetensors").network.state_dict())
    before, after = states
    changed = {name[:7] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"heads.0", "heads.1"}


@pytest.mark.slow
def test_training_can_start_from_a_checkpoint_of_the_same_network(data, tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    training.train(preset(), data, first)
    idle = preset(name="idle", phases=(Phase(trains="branches", epochs=1, learning_rate=1e-9),))
    training.train(idle, data, second, start_from=first)
    before, after = Checkpoint.load(first), Checkpoint.load(second)
    torch.testing.assert_close(
        before.network.stages.state_dict(), after.network.stages.state_dict()
    )
    assert after.description.name == "dfb-cifar10"

    with pytest.raises(DfbnetError, match="differ in their architecture"):
        training.train(PRESETS["cifar10"], data, second, start_from=first)
    shutil.copytree(data / "train", tmp_path / "other")
    (tmp_path / "other" / "red").rename(tmp_path / "other" / "pink")
    with pytest.raises(DfbnetError, match="only one has 'pink'"):
        training.train(idle, tmp_path / "other", second, start_from=first)


@pytest.mark.slow
def test_no_proof_rests_on_the_training_images(data, tmp_path):
    training.train(preset(), data, out := tmp_path / "model.safetensors")
    seen = seen_images(out)
    parts = load_dataset(data, PREPROCESSING).split(preset().held_out_share, preset().seed)
    known = [{is_among(seen, path, PREPROCESSING) for path in part.images.paths} for part in parts]
    assert known == [{True}, {False}]
    assert not Checkpoint.load(out).seen


def test_the_held_out_images_are_apart_and_balanced(data):
    kept, held_out = load_dataset(data, PREPROCESSING).split(0.1, seed=0)
    assert (len(kept), held_out.classes.bincount().tolist()) == (81, [3, 3, 3])
    assert len({*kept.images.paths, *held_out.images.paths}) == 90


def test_epochs_are_shared_between_phases():
    paper = PRESETS["paper-cifar10"]
    assert [[p.epochs for p in paper.with_epochs(n).phases] for n in (2, 30)] == [[1, 1], [20, 10]]
    with pytest.raises(DfbnetError, match="each of 2 phases"):
        paper.with_epochs(1)


def test_augmentation_flips_exactly_and_stretches_within_its_limits():
    torch.manual_seed(0)
    square = torch.zeros(200, 64, 64, 3, dtype=torch.uint8)
    square[:, 16:48, 12:44] = 255
    flips = torch.ones(200, dtype=torch.bool)
    still = augment(square, flips, Augmentation(shift=0, scale=1, aspect_ratio=1))
    torch.testing.assert_close(still, square.flip(2).float(), atol=0.01, rtol=0)

    lit = augment(square, flips, Augmentation(shift=2, scale=1.25, aspect_ratio=1.3))[..., 0] > 127
    widths, heights = lit.any(dim=1).sum(dim=1), lit.any(dim=2).sum(dim=1)
    for factors, limit in (((widths * heights).sqrt() / 32, 1.25), (widths / heights, 1.3)):
        assert (1 / factors.min(), factors.max()) == pytest.approx((limit, limit), abs=0.08)


def test_cutout_hides_one_square_and_every_pixel_as_often():
    torch.manual_seed(0)
    black = torch.zeros(4000, 8, 8, 3, dtype=torch.uint8)
    chosen = Augmentation(shift=0, scale=1, aspect_ratio=1, cutout=3)
    hidden = augment(black, torch.zeros(4000, dtype=torch.bool), chosen)[..., 0] > 0
    widths, heights = hidden.any(dim=1).sum(dim=1), hidden.any(dim=2).sum(dim=1)
    assert torch.equal(hidden.sum(dim=(1, 2)), widths * heights)
    assert set(widths.tolist()) == set(heights.tolist()) == {1, 2, 3}
    assert hidden.float().mean(dim=0).flatten().tolist() == pytest.approx([0.09] * 64, abs=0.02)


def test_temperatures_undo_overconfidence():
    torch.manual_seed(0)
    network = build_network(TINY, 4, PREPROCESSING)
    before = network.last_layers()[0].weight.clone()
    honest = 2 * torch.randn(5000, 4)
    classes = torch.distributions.Categorical(logits=honest).sample()
    fitted = fit_temperatures(network, torch.stack([2 * honest, honest, honest / 2]), classes)
    torch.testing.assert_close(fitted, honest.expand(3, -1, -1), rtol=0.05, atol=0)
    torch.testing.assert_close(network.last_layers()[0].weight, before / 2, rtol=0.05, atol=0)


def test_default_thresholds_stop_where_a_branch_starts_to_err():
    branch = np.linspace(0.5, 1, 4000, dtype=np.float32)
    truth = np.zeros(4000, np.intp)
    record = ExitAnswers(
        np.stack([branch, branch]), np.stack([branch < 0.9, truth, truth]), ONE_LABEL
    )
    assert most_permissive_shared(record, truth, max_loss=0.003) == (0.9, 0.0)
    few = ExitAnswers(record.confidences[:, -50:], record.decisions[:, -50:], ONE_LABEL)
    assert most_permissive_shared(few, truth[-50:], max_loss=0.003) == (1.0, 0.0)


def test_early_exits_may_spend_what_fusion_gains():
    branch = np.linspace(0.5, 1, 4000, dtype=np.float32)
    truth, unsure = np.zeros(4000, np.intp), branch < 0.6
    confidences = np.stack([branch, np.where(unsure, 0.7, 0.99)])
    # Only fusion fixes the full model's errors: a fifth of the images, or 0.1 of the range.
    helped = ExitAnswers(confidences, np.stack([branch < 0.9, unsure, truth]), ONE_LABEL)
    assert most_permissive_shared(helped, truth, max_loss=0.003) == (0.81, 0.75)


@pytest.mark.slow
def test_the_command(command, data, tmp_path):
    out = tmp_path / "new" / "model.safetensors"
    done = command("train", "--preset", "cifar10", "--data", data, "--out", out, "--epochs", 1)
    assert "broken.png: not an image" in done.err
    assert Checkpoint.load(out).description.name == "dfb-cifar10"
    done = command("train", "--preset", "nope", "--data", data, "--out", out, status=1)
    assert "choose from cifar10, cifar10-refine, paper-cifar10" in done.err
