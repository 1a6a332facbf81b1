"""`optimize` and the learner on a GPU that is short of memory. Neither may plan for a CPU."""

import shutil

import pytest
import torch
from colours import STATED

from dfbnet.engines import DfbnetError
from dfbnet.engines.backends.devices.bindings_driver import BindingsDriver
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.files import cache_folder_for
from dfbnet.engines.errors import BackendError, ShortageError
from dfbnet.engines.learning.messages import LearnerConfig
from dfbnet.export import optimize
from dfbnet.export.learner import round as learner_round
from dfbnet.export.learner.request import RoundRequest, SearchOptions
from dfbnet.export.optimizer import inputs
from dfbnet.export.optimizer.candidates.student import Student
from dfbnet.export.target import ServingTarget, on_first_that_works
from stored_images import write_files

REMEDY = r"^GPU 0 ran out of memory\. .*nvidia-smi.*--batch-size.*$"
IN_PYTORCH = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
IN_THE_DRIVER = BackendError("the CUDA driver answered CUDA_ERROR_OUT_OF_MEMORY")


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def fake_gpu(stand_in):
    return stand_in("cuda-bindings")


@pytest.fixture
def earlier(network, shared, tmp_path):
    made = shared("as-it-is", lambda out: optimize(network, None, out, device="cpu", **STATED))
    return Bundle.open(shutil.copytree(made, tmp_path / "b"))


@pytest.mark.parametrize(
    "error",
    [
        IN_PYTORCH,
        IN_THE_DRIVER,
        RuntimeError("cuMemAlloc failed: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        Exception("Status Message: \nBFCArena Failed to allocate memory for requested buffer"),
    ],
)
def test_each_librarys_words_for_it_end_the_run_on_the_first_back_end(fake_gpu, error):
    def attempt(target):
        tried.append(target.backend)
        raise BackendError("it cannot run the model") from error

    tried = []
    with pytest.raises(ShortageError, match=REMEDY):
        on_first_that_works(ServingTarget.choices("auto", None), attempt)
    assert tried == ["tensorrt"]


@pytest.mark.slow
def test_in_training_it_is_one_message_and_the_bundle_and_the_scores_are_kept(
    fake_gpu, earlier, run_job, costs, only_small, monkeypatch
):
    costs.by_word["small"] = 0.05
    monkeypatch.setattr(Student, "loss", raising(IN_PYTORCH))
    with pytest.raises(ShortageError, match=REMEDY):
        run_job(backend="torch")
    assert Bundle.open(earlier.folder) == earlier
    assert (cache_folder_for("unfinished", earlier.folder) / "scores/scores.sqlite").exists()


@pytest.mark.slow
def test_a_candidate_that_finds_no_memory_is_not_just_left_out(
    fake_gpu, run_job, costs, only_small, monkeypatch
):
    def of_body(profile, graph):
        if profile.int8:
            raise BackendError("it cannot run") from IN_THE_DRIVER
        return 0.2

    monkeypatch.setattr(costs, "of_body", of_body)
    with pytest.raises(ShortageError, match=REMEDY):
        run_job(train_minutes=0)


def test_so_it_is_in_the_check_of_expect(fake_gpu, run_job, monkeypatch):
    monkeypatch.setattr(inputs, "check_expected", raising(IN_PYTORCH))
    with pytest.raises(ShortageError, match=REMEDY):
        run_job()


@pytest.mark.slow
def test_no_memory_for_the_model_makes_no_plan_for_the_cpu(fake_gpu, run_job, monkeypatch):
    monkeypatch.setattr(BindingsDriver, "allocate", raising(IN_THE_DRIVER))
    with pytest.raises(ShortageError, match=REMEDY):
        run_job(train_minutes=0, precision="fp32")


def test_nor_does_a_failure_that_names_no_cause(fake_gpu):
    def attempt(target):
        if target.gpu is not None:
            raise BackendError("TensorRT did not load the plan; its log above says why")

    with pytest.raises(BackendError, match="--device cpu"):
        on_first_that_works(ServingTarget.choices("auto", None), attempt)


def test_nor_does_a_gpu_with_no_memory_for_another_process(fake_gpu):
    fake_gpu.is_taken = True
    with pytest.raises(BackendError, match=r"GPU 0 takes no more work.*--device cpu"):
        ServingTarget.choices("auto", None)
    assert ServingTarget.choices("auto", "cpu")[0].gpu is None
    fake_gpu.count = 0
    assert ServingTarget.choices("auto", None)[0].gpu is None


@pytest.mark.parametrize(
    ("on_gpu", "given", "outcome"),
    [
        (True, None, "^device 0$"),
        (True, 1, "^device 1$"),
        (False, None, "^device cpu$"),
        (None, None, "^device None$"),
        (True, "cpu", "servers run on a GPU, so --device cpu"),
        (False, 0, "servers run on a CPU, so --device 0"),
    ],
)
def test_a_round_plans_for_the_servers_kind_of_device(
    own_bundle, tmp_path, monkeypatch, on_gpu, given, outcome
):
    def stop(settings, *_):
        raise DfbnetError(f"device {settings.device}")

    monkeypatch.setattr(learner_round, "improve", stop)
    write_files(tmp_path / "s", {"a.jpg": b""})
    config, search = LearnerConfig(on_gpu=on_gpu, max_disagreement=0.1), SearchOptions(device=given)
    request = RoundRequest(
        bundle=own_bundle, sample=tmp_path / "s", config=config, search=search, allows_int8=False
    )
    with pytest.raises(DfbnetError, match=outcome):
        learner_round.learn_once(request)
