"""The rule, alone and inside the real chain, against a plain reference for one image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfbnet.engines import BackendError, ScoreError
from dfbnet.engines.backends.devices.host import HostDevice
from dfbnet.engines.bundle.manifest import Graph, StoredFile, TensorSpec
from dfbnet.engines.evaluation.exit_answers import ExitAnswers
from dfbnet.engines.runtime.chain import Chain
from dfbnet.engines.runtime.decision import passes
from dfbnet.engines.runtime.task import Task
from dfbnet.engines.runtime.tasks.one_label import ONE_LABEL
from dfbnet.engines.runtime.workspace import Workspace
from helpers import forcing, reference_answer


class TableBackend:
    """Looks scores up. An image is its own index, and so are its features."""

    def __init__(self, table, max_batch):
        self.table, self.device, self.runs = table, HostDevice(), []
        file = StoredFile(name="none", sha256="")
        scores = TensorSpec(name="scores", dtype="float32", shape=table.shape[2:])
        inputs = [TensorSpec(name=str(n), dtype="uint8", shape=(1,)) for n in range(len(table))]
        graphs = [Graph(file=file, input=spec, features=None, scores=scores) for spec in inputs]
        self.chain = Chain(
            Workspace(graphs, self, self.device, [max_batch] * len(graphs)), ONE_LABEL
        )

    def prepare(self, binding, batch):
        segment, arrays = int(binding.input.spec.name), self.device.arrays

        def launch():
            images = arrays[binding.input][:batch, 0]
            self.runs += [(image, segment) for image in images.tolist()]
            arrays[binding.scores][:batch] = self.table[segment, images]
            if binding.features:
                arrays[binding.features][:batch, 0] = images

        return launch

    def complete(self, thresholds):
        return self.chain.complete([np.uint8([n]) for n in range(len(thresholds))], thresholds)


@st.composite
def cases(draw):
    exits, images = draw(st.integers(1, 5)), draw(st.integers(1, 30))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    # Eighths are exact in float32, so confidences often equal their thresholds.
    table = (random.multinomial(8, [0.6, 0.3, 0.1], (exits, images)) / 8).astype(np.float32)
    threshold = st.sampled_from([0.0, 0.5, 0.625, 0.75, 1.0]) | st.floats(0, 1)
    return table, [draw(st.tuples(*[threshold] * exits)) for _ in range(images)]


@given(cases(), st.integers(1, 9))
def test_the_chain_follows_the_rule(case, max_batch):
    table, thresholds = case
    backend = TableBackend(table, max_batch)
    needed = []
    for image, row in enumerate(backend.complete(thresholds)):
        exit_number, fused, scores = reference_answer(table[:, image], thresholds[image])
        assert (len(row.scores), row.fused) == (exit_number, fused)
        np.testing.assert_allclose(row.answer(), scores, rtol=1e-6)
        assert (row.top, row.gate) == (row.answer().argmax(), row.answer().max())
        needed += [(image, segment) for segment in range(exit_number)]
    assert sorted(backend.runs) == needed


@given(cases())
def test_stored_scores_follow_the_rule(case):
    table, (thresholds, *_) = case
    for image, replayed in enumerate(
        zip(*ExitAnswers.from_scores(table, ONE_LABEL).replay(thresholds), strict=True)
    ):
        exit_number, fused, scores = reference_answer(table[:, image], thresholds)
        assert replayed == (exit_number - 1 + fused, scores.argmax())


@given(cases())
def test_the_chains_quick_way_to_the_gate_is_the_one_that_is_proved(case):
    for batch in case[0]:
        quick = ONE_LABEL.judge_one(batch[0], 0, False, None)
        assert quick == Task.judge_one(ONE_LABEL, batch[0], 0, False, None)


def test_a_threshold_of_one_never_passes():
    assert not passes(ONE_LABEL.gate(np.float32([[1, 0], [1.0000001, 0]])), 1.0).any()


def test_a_threshold_is_not_rounded_to_float32():
    assert float(np.float32(0.99)) > 0.99
    assert passes(ONE_LABEL.gate(np.float32([[0.99, 0.01]])), 0.99).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("batch", [1, 4])
def test_a_branch_that_is_not_finite_passes_its_image_on(bad, batch):
    table = np.tile(np.float32([[[0.6, 0.4]], [[0.7, 0.3]], [[0.2, 0.8]]]), (1, 3, 1))
    table[1, 1:] = bad
    thresholds = [forcing(1), forcing(1), forcing(3)]
    rows = TableBackend(table, batch).complete(thresholds)
    assert [row.answer()[0] for row in rows] == pytest.approx([0.7, 0.2, 0.2])
    record = ExitAnswers.from_scores(table, ONE_LABEL)
    assert [record.replay(own)[1][n] for n, own in enumerate(thresholds)] == [0, 1, 1]


def test_a_full_model_that_is_not_finite_fails_its_own_row_only():
    table = np.full((3, 3, 2), 0.5, np.float32)
    table[2, 1] = np.nan
    first, bad, last = TableBackend(table, 4).complete([forcing(3), forcing(2), forcing(2)])
    with pytest.raises(ScoreError, match="the full model's scores are not finite"):
        bad.answer()
    assert first.answer().tolist() == last.answer().tolist() == [0.5, 0.5]


def test_the_chain_works_again_after_ctrl_c(monkeypatch):
    backend = TableBackend(np.full((3, 9, 2), 0.5, np.float32), 4)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(backend.chain.workspace, "forget", interrupt)
        with pytest.raises(KeyboardInterrupt):
            backend.complete([forcing(3)] * 9)
    backend.runs.clear()
    backend.complete([forcing(1)])
    assert backend.runs == [(0, 0), (0, 1)]
    backend.chain.close()
    with pytest.raises(BackendError, match="closed"):
        backend.complete([forcing(1)])[0].answer()
