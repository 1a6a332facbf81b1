"""When the learner runs a round, and what it does when one fails. A script plays the round."""

import os
import time
from contextlib import contextmanager
from threading import Event, Thread

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.files import cache_folder_for
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.ownership import scratch_folder
from dfbnet.engines.learning.messages import (
    FinishedRound,
    LearnerConfig,
    LearnerLaunch,
    LearnerStatus,
)
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.engines.sources.sampling import shuffled_images
from dfbnet.export.learner import commands, loop, schedule
from dfbnet.export.learner import round as learning_round
from dfbnet.export.learner.loop import Learner
from dfbnet.export.learner.request import CANDIDATE, SearchOptions
from dfbnet.export.learner.sample import is_folder_of_images, locate_sample
from dfbnet.export.optimizer.result import NoGainError
from helpers import eventually
from stored_images import write_files, zip_of

ROUND = """
import os, time
from dfbnet.export.learner.request import RoundResult
def run(request):
    if (crash := request.sample / "crash").exists():
        crash.unlink()
        os.kill(os.getpid(), 9)
    while (request.sample / "hang").exists():
        time.sleep(0.01)
    return RoundResult(outcome="done", images=len([*request.sample.glob("*.png")]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (found := TrafficFolder.within(tmp_path, "tiny-fp32")).path.mkdir()
    (tmp_path / "fake_round.py").write_text(ROUND)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loop, "ROUND", "fake_round:run")
    monkeypatch.setattr(loop, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(schedule, "_FIRST_RETRY_SECONDS", 0.3)
    return found


@pytest.fixture
def learning(own_bundle, folder):
    @contextmanager
    def running():
        learner = Learner(own_bundle, folder, min_images=4)
        (thread := Thread(target=learner.run)).start()
        try:
            yield
        finally:
            learner.stopping.set()
            thread.join()

    return running


def add_images(folder, count):
    for _ in range(count):
        folder.image_path(time.time_ns(), "png").touch()


def reaches(folder, **fields):
    eventually(lambda: folder.read(LearnerStatus).model_dump(include={*fields}) == fields)


def test_it_learns_at_enough_images_as_they_double_and_after_a_fall(learning, folder):
    with learning():
        add_images(folder, 3)
        reaches(folder, photos=3, next_round_at=4, rounds=0)
        add_images(folder, 1)
        reaches(folder, next_round_at=8, rounds=1, outcome="done")
    with learning():
        add_images(folder, 3)
        reaches(folder, photos=7, rounds=1)
        add_images(folder, 1)
        reaches(folder, next_round_at=16, rounds=2)
        folder.write(LearnerConfig(since=time.time_ns()))
        reaches(folder, photos=0, next_round_at=4)
        add_images(folder, 4)
        reaches(folder, rounds=3)


def test_a_round_that_is_killed_is_reported_and_tried_again(learning, folder):
    (folder.path / "crash").touch()
    add_images(folder, 4)
    with learning():
        reaches(folder, error="its process was killed by SIGKILL", failures=1, rounds=0)
        reaches(folder, error=None, failures=1, rounds=1)


def test_a_round_on_images_from_before_a_fall_is_cancelled(learning, folder):
    (folder.path / "hang").touch()
    add_images(folder, 4)
    with learning():
        reaches(folder, state="learning")
        folder.write(LearnerConfig(since=time.time_ns()))
        reaches(folder, state="waiting", photos=0, rounds=0, failures=0)


@pytest.mark.parametrize("cause", ["stopped", "stopped at once", "new config"])
def test_one_round_that_is_interrupted_is_no_success(cause, folder, own_bundle):
    add_images(folder, 4)
    learner = Learner(own_bundle, folder)
    assert learner.run(once=True) == "done"
    (folder.path / "hang").touch()

    def interrupt():
        reaches(folder, state="learning")
        if cause == "stopped":
            learner.stopping.set()
        else:
            folder.write(LearnerConfig(since=1))

    if cause == "stopped at once":
        learner.stopping.set()
    else:
        Thread(target=interrupt).start()
    with pytest.raises(DfbnetError, match="the round did not finish"):
        learner.run(once=True)
    assert folder.read(LearnerStatus).rounds == 1


def test_one_learner_is_elected_and_another_takes_over(learning, folder, own_bundle):
    add_images(folder, 4)
    folder.write(LearnerStatus(state="learning"))
    with (elected := folder.learner_lock()), learning():
        with pytest.raises(DfbnetError, match="another learner is at work"):
            Learner(own_bundle, folder).run(once=True)
        assert folder.read(LearnerStatus) == LearnerStatus(state="learning")
        elected.release()
        reaches(folder, failures=1, rounds=1)


def test_a_fatal_error_is_recorded_only_while_no_other_learner_leads(folder, own_bundle):
    folder.write(LearnerStatus(rounds=2))
    with folder.learner_lock():
        loop.record_fatal_error(folder, "it broke")
    assert folder.read(LearnerStatus) == LearnerStatus(rounds=2)
    (own_bundle / "manifest.json").write_text("half written")
    with pytest.raises(DfbnetError) as raised:
        Learner(own_bundle, folder).run()
    assert folder.read(LearnerStatus) == LearnerStatus(rounds=2, fatal_error=str(raised.value))


@pytest.mark.parametrize("device", [0, "cpu"])
def test_a_servers_learner_takes_its_hardware_and_the_variables(
    folder, own_bundle, monkeypatch, device
):
    ran = []
    monkeypatch.setattr(Learner, "run", lambda learner, once: ran.append(learner))
    monkeypatch.setattr(commands, "_stop_on_signals", Event)
    monkeypatch.setattr(commands, "_lower_priority", lambda shares_cores: ran.append(shares_cores))
    monkeypatch.setenv("TTY_COMPATIBLE", "")
    monkeypatch.setenv("DFBNET_BRANCH_FROM", "a b")
    commands.learn_for_server(None, LearnerLaunch(own_bundle, folder.path, "torch", device, 3, int))
    shares_cores, learner = ran
    assert (shares_cores, learner.folder, learner.set_up_logs) == (True, folder, int)
    expected = SearchOptions(backend="torch", device=device, threads=3, branch_from=["a", "b"])
    assert learner.search == expected


@pytest.mark.parametrize("data", ["in", "in/a.zip", "in/*.zip", "list.csv"])
def test_any_source_is_counted_and_reaches_the_optimiser(
    data, own_bundle, command, tmp_path, monkeypatch
):
    def improve(settings, _):
        raise NoGainError(f"{len(shuffled_images(settings.source))} were drawn")

    files = {f"{number}.png": b"x" for number in range(3)}
    table = b"path,thumbnail\nin/a.zip,t.png"
    write_files(tmp_path, {"in/a.zip": zip_of(files | {"0.json": b""}), "list.csv": table})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "_stop_on_signals", Event)
    monkeypatch.setattr(commands, "_lower_priority", lambda shares_cores: None)
    monkeypatch.setattr(learning_round, "improve", improve)
    monkeypatch.setattr(Learner, "_run_round", lambda _, given: learning_round.learn_once(given))
    printed = command("learn", own_bundle, "--data", data, "--column", "path", "--once")
    assert "No new version from 3 images: 3 were drawn" in printed.out
    assert os.listdir("in") == ["a.zip"]  # noqa: PTH208


def test_a_stray_archive_does_not_mix_the_models_of_a_servers_folder(folder, tmp_path):
    folder.write(LearnerStatus())
    (tmp_path / "backup.zip").touch()
    assert is_folder_of_images(str(tmp_path))


def test_a_full_sample_is_learnt_from_again_once_it_is_all_new():
    last = FinishedRound(model_id="m", brief=LearnerConfig(), photos=50, newest=100)

    def due_at(times, model_id="m"):
        return schedule.next_round_at(10, last, model_id, LearnerConfig(), times)

    assert due_at(range(100, 150)) == 100
    assert due_at(range(101, 151)) == due_at(range(50), model_id="another") == 10
    firsts = [schedule.first_round_at(Goal("disagreement", x, 0.95)) for x in (0.02, 0.002)]
    assert firsts == [1000, 10_000]


def test_data_may_be_the_servers_folder_or_the_images_own(tmp_path):
    assert locate_sample(tmp_path / "not yet", "m") is None
    (tmp_path / "for-another").mkdir()
    assert locate_sample(tmp_path, "m") is None
    (tmp_path / "cat.jpg").touch()
    assert locate_sample(tmp_path, "m").path == tmp_path
    (own := tmp_path / "for-m").mkdir()
    assert locate_sample(tmp_path, "m").path == locate_sample(own, "m").path == own


def test_a_learner_starts_by_clearing_what_a_killed_one_left_and_no_more(own_bundle, tmp_path):
    folder, killed = TrafficFolder(tmp_path / "photos"), scratch_folder(own_bundle, CANDIDATE)
    left = [killed.__enter__(), cache_folder_for("learning", folder.path) / "photos"]
    for path in (left[1], theirs := own_bundle / ".candidate"):
        path.mkdir()
    learner = loop.Learner(own_bundle, folder)
    learner.stopping.set()
    learner._lead(once=False)
    assert [path.exists() for path in (*left, theirs)] == [False, False, True]
