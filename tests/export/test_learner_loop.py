"""When the learner runs a round, and what it does when one fails. A script plays the round."""

import sys
import time
from contextlib import contextmanager
from threading import Thread

import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.files import cache_folder_for
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.ownership import scratch_folder
from dfbnet.engines.learning.notes import Attempt, Brief, LearnerStatus
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.export.learner import loop, schedule
from dfbnet.export.learner.loop import Learner
from dfbnet.export.learner.photos import locate_sample
from dfbnet.export.learner.request import CANDIDATE
from helpers import eventually

ROUND = """
import glob, json, os, sys, time
folder = sys.argv[1]
if os.path.exists(f"{folder}/crash"):
    os.remove(f"{folder}/crash")
    os.kill(os.getpid(), 9)
while os.path.exists(f"{folder}/hang"):
    time.sleep(0.01)
print(json.dumps({"outcome": "done", "photos": len(glob.glob(f"{folder}/*.png"))}))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (found := TrafficFolder.within(tmp_path, "tiny-fp32")).path.mkdir()
    monkeypatch.setattr(loop, "ROUND_COMMAND", (sys.executable, "-c", ROUND, str(found.path)))
    monkeypatch.setattr(loop, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(schedule, "_FIRST_RETRY_SECONDS", 0.3)
    return found


@pytest.fixture
def learning(own_bundle, folder):
    @contextmanager
    def running():
        learner = Learner(own_bundle, folder, min_photos=4)
        (thread := Thread(target=learner.run)).start()
        try:
            yield
        finally:
            learner.stopping.set()
            thread.join()

    return running


def add_photos(folder, count):
    for _ in range(count):
        folder.photo(time.time_ns(), "png").touch()


def reaches(folder, **fields):
    eventually(lambda: folder.read(LearnerStatus).model_dump(include={*fields}) == fields)


def test_it_learns_at_enough_photos_as_they_double_and_after_a_fall(learning, folder):
    with learning():
        add_photos(folder, 3)
        reaches(folder, photos=3, next_round_at=4, rounds=0)
        add_photos(folder, 1)
        reaches(folder, next_round_at=8, rounds=1, outcome="done")
    with learning():
        add_photos(folder, 3)
        reaches(folder, photos=7, rounds=1)
        add_photos(folder, 1)
        reaches(folder, next_round_at=16, rounds=2)
        folder.write(Brief(since=time.time_ns()))
        reaches(folder, photos=0, next_round_at=4)
        add_photos(folder, 4)
        reaches(folder, rounds=3)


def test_a_round_that_is_killed_is_reported_and_tried_again(learning, folder):
    (folder.path / "crash").touch()
    add_photos(folder, 4)
    with learning():
        reaches(folder, error="its process was killed by SIGKILL", failures=1, rounds=0)
        reaches(folder, error=None, failures=1, rounds=1)


def test_a_round_on_photos_from_before_a_fall_is_given_up(learning, folder):
    (folder.path / "hang").touch()
    add_photos(folder, 4)
    with learning():
        reaches(folder, state="learning")
        folder.write(Brief(since=time.time_ns()))
        reaches(folder, state="waiting", photos=0, rounds=0, failures=0)


@pytest.mark.parametrize("cause", ["stopped", "stopped at once", "new brief"])
def test_one_round_that_is_interrupted_is_no_success(cause, folder, own_bundle):
    add_photos(folder, 4)
    learner = Learner(own_bundle, folder)
    assert learner.run(once=True) == "done"
    (folder.path / "hang").touch()

    def interrupt():
        reaches(folder, state="learning")
        if cause == "stopped":
            learner.stopping.set()
        else:
            folder.write(Brief(since=1))

    if cause == "stopped at once":
        learner.stopping.set()
    else:
        Thread(target=interrupt).start()
    with pytest.raises(DfbnetError, match="the round did not finish"):
        learner.run(once=True)
    assert folder.read(LearnerStatus).rounds == 1


def test_one_learner_is_elected_and_another_takes_over(learning, folder, own_bundle):
    add_photos(folder, 4)
    folder.write(LearnerStatus(state="learning"))
    with (elected := folder.learner_lock()), learning():
        with pytest.raises(DfbnetError, match="another learner is at work"):
            Learner(own_bundle, folder).run(once=True)
        assert folder.read(LearnerStatus) == LearnerStatus(state="learning")
        elected.release()
        reaches(folder, failures=1, rounds=1)


def test_a_full_sample_is_learnt_from_again_once_it_is_all_new():
    last = Attempt(model_id="m", brief=Brief(), photos=50, newest=100)

    def due_at(times, model_id="m"):
        return schedule.next_round_at(10, last, model_id, Brief(), times)

    assert due_at(range(100, 150)) == 100
    assert due_at(range(101, 151)) == due_at(range(50), model_id="another") == 10
    firsts = [schedule.first_round_at(Goal("disagreement", x, 0.95)) for x in (0.02, 0.002)]
    assert firsts == [1000, 10_000]


def test_data_may_be_the_servers_folder_or_the_photos_own(tmp_path):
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
