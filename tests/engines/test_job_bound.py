"""`classify --out` under the bound, on real files: audits, revisits, and resuming either."""

import random
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from dfbnet.engines import DfbnetError
from dfbnet.engines.backends.decoding.codec import codec_name
from dfbnet.engines.jobs import shard_batches
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.bound.promise import Promise
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.job import run_job
from dfbnet.engines.jobs.journal import Journal
from dfbnet.engines.jobs.labeller import AUDIT_RATE, LabelSettings
from dfbnet.engines.jobs.local_labeller import LocalLabeller
from dfbnet.engines.jobs.passes import Passes
from dfbnet.engines.jobs.revisit import Revisit
from dfbnet.engines.jobs.tables import Layout
from dfbnet.engines.model import Model
from dfbnet.engines.runtime import image_stream
from dfbnet.engines.runtime.workspace import Workspace
from dfbnet.engines.sources.listing import find_sources
from helpers import certify_by_hand, encode, jpegs_of, run
from standin import can_decode
from stored_images import classify, read_rows, tar_of, write_files
from support.local_ray import local_ray

BOUND, FILES = 0.1, 400


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random.seed(0)


@pytest.fixture
def certified(own_bundle):
    """By its certificate, every image may leave at the first exit."""
    certify_by_hand(own_bundle, (0, 0, 0), bound=BOUND)
    return own_bundle


@pytest.fixture(scope="module")
def images(pixels, scores):
    """So many files, of which the first exit changes the last `wrong`. Each name has its image."""
    is_same, contents = scores[0].argmax(1) == scores[-1].argmax(1), [*map(encode, pixels)]

    def make(wrong, count=FILES, prefix=""):
        chosen = [*np.resize(np.flatnonzero(is_same), count - wrong)]
        chosen += [*np.resize(np.flatnonzero(~is_same), wrong)]
        return {f"{prefix}{n:04}-{image:02}.png": contents[image] for n, image in enumerate(chosen)}

    return make


@pytest.fixture
def changed(scores):
    def count(out="out.jsonl"):
        rows = [row for row in read_rows(out).values() if not row["error"]]
        return sum(row["class_id"] != scores[-1, int(row["file"][-6:-4])].argmax() for row in rows)

    return count


@pytest.fixture
def job(certified, known_costs, monkeypatch):
    monkeypatch.setattr(image_stream, "HAS_SHARED_MEMORY", False)

    def start(name="in", is_fixed=False, audit_rate=AUDIT_RATE, **options):
        model = Model.load(certified, **{"device": "cpu"} | options)
        manifest, promise = model.bundle.manifest, None if is_fixed else Promise.of(model.bundle)
        with closing(
            LocalLabeller(model, (), LabelSettings(2, audit_rate, None, False))
        ) as labeller:
            layout, out = Layout(manifest, manifest.version, 2), Destination.at("out.jsonl")
            return run_job(find_sources(name), out, layout, labeller, promise)

    return start


def answers():
    with closing(Journal(Path("out.jsonl.progress"))) as journal:
        return dict(journal.answers())


def test_a_job_like_its_sample_saves_and_its_audited_rows_are_the_full_models(job, images, scores):
    write_files(Path("in"), images(0))
    summary = job()
    assert (summary.this_run.read_again, summary.changed.found) == (0, 0)
    assert 0 < summary.bound.changed_at_most == summary.changed.interval[1] <= BOUND
    rows = read_rows("out.jsonl").values()
    for row in rows:
        expected = scores[row["exit"] - 1, int(row["file"][-6:-4])]
        assert row["confidence"] == pytest.approx(expected.max(), abs=1e-3)
    by_exit = np.bincount([row["exit"] - 1 for row in rows])
    assert 0 < summary.changed.audited <= by_exit[2] < FILES
    assert summary.compute_saved == pytest.approx(1 - by_exit @ [0.2, 0.4, 1.1] / FILES)
    assert "Within the bound: at most 10% disagreement at 95% confidence" in str(summary)


@pytest.mark.usefixtures("even_draws")
@pytest.mark.parametrize("wrong", [60, FILES])
def test_files_that_contradict_the_certificate_end_within_the_bound(job, images, changed, wrong):
    write_files(Path("in"), {"a.tar": tar_of(images(wrong))})
    summary = job()
    assert changed() / FILES <= summary.bound.changed_at_most <= BOUND
    before = Path("out.jsonl").read_bytes()
    again = job()
    assert (again.this_run.files, again.this_run.read_again, again.bound) == (0, 0, summary.bound)
    assert Path("out.jsonl").read_bytes() == before


def test_a_revisit_is_paid_for_and_opens_only_the_shards_that_it_needs(
    job, images, changed, monkeypatch
):
    write_files(Path("in"), {"exact.tar": tar_of(images(5, 10))})
    job()
    write_files(Path("in"), images(40, 200) | {"b.tgz": tar_of(images(40, 200), "w:gz")})
    job(is_fixed=True, audit_rate=0)
    assert changed() == 80
    opened, members = [], shard_batches.members
    monkeypatch.setattr(
        shard_batches, "members", lambda file, *how: opened.append(file.name) or members(file, *how)
    )
    summary = job()
    again = summary.this_run.read_again
    assert changed() == 85 - summary.changed.found
    assert changed() <= BOUND * summary.rows == 41
    assert {*opened} == {"in/b.tgz"}
    assert summary.compute_saved == pytest.approx(1 - (400 * 0.2 + (10 + again) * 1.1) / 410)


def test_a_job_that_is_killed_in_a_revisit_draws_the_same_rows(job, images, monkeypatch):
    write_files(Path("in"), images(0))
    job(is_fixed=True, audit_rate=0)
    finish = Revisit.finish

    def and_stop(revisit, outcomes):
        finish(revisit, outcomes)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Revisit, "finish", and_stop)
        job()
    shutil.copy("out.jsonl.progress", "interrupted")
    done, outputs = sum(bool(item.audit) for item in answers().values()), []
    for seed in (1, 2):
        random.seed(seed)
        shutil.copy("interrupted", "out.jsonl.progress")
        summary = job()
        outputs.append([row["exit"] for row in read_rows("out.jsonl").values()])
    assert 0 < done == summary.changed.audited - summary.this_run.read_again < outputs[0].count(3)
    assert outputs[0] == outputs[1] and 1 in outputs[0]


def test_rows_that_cannot_be_checked_fail_and_come_back_with_their_files(job, images, changed):
    files = images(100)
    write_files(Path("in"), files)
    job(is_fixed=True, audit_rate=0)
    before = answers()
    for name in (gone := sorted(files)[-100:]):
        Path("in", name).unlink()
    summary = job()
    assert (summary.rows, summary.failed, changed()) == (FILES, 100, 0)
    assert "cannot be read again" in summary.failures[f"in/{gone[0]}"]
    assert sum(before[number] == answer for number, answer in answers().items()) == 100
    write_files(Path("in"), files)
    assert (job().failed, changed()) == (0, 0)


def test_storage_that_is_gone_for_good_stops_only_one_run(job, images, changed, monkeypatch):
    write_files(Path("old"), images(150, 150))
    job("old", is_fixed=True, audit_rate=0)
    write_files(Path("in"), images(0, 10))
    finish = Revisit.finish

    def in_an_outage(revisit, outcomes):
        for item in outcomes:
            item.answer, item.error, item.is_outage = None, "the host is down", True
        finish(revisit, outcomes)

    monkeypatch.setattr(Revisit, "finish", in_an_outage)
    with pytest.raises(DfbnetError, match="100 reads in a row"):
        job()
    assert (job().failed, changed()) == (150, 0)


def test_a_revisit_reads_a_shard_that_was_left_unfinished(job, images, changed, monkeypatch):
    write_files(Path("old"), {"a.tar": tar_of(images(200, 200))})
    write_files(Path("in"), images(0, 10))
    finish = Backlog.finish

    def and_stop(backlog, outcomes):
        finish(backlog, [item for item in outcomes if item.member])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Backlog, "finish", and_stop)
        job("old", is_fixed=True, audit_rate=0)
    summary = job()
    assert ([*summary.failures], summary.rows > 11, changed()) == (["old/a.tar"], True, 0)
    assert (job("old").failed, len(read_rows("out.jsonl"))) == (0, 210)


def test_an_audit_that_only_measures_cannot_fail_its_row(job, images, monkeypatch):
    collect = Workspace.collect

    def overflowing(workspace):
        segment, rows, scores = collect(workspace)
        return segment, rows, scores * (np.nan if segment == 2 and rows[0].withheld else 1)

    monkeypatch.setattr(Workspace, "collect", overflowing)
    write_files(Path("in"), images(0, 10))
    assert job(is_fixed=True, audit_rate=1).exit_ratios[0] == 1


def test_a_few_deleted_files_keep_their_rows(job, images):
    files = images(0)
    write_files(Path("in"), files)
    job(is_fixed=True, audit_rate=0)
    for name in sorted(files)[:10]:
        Path("in", name).unlink()
    summary = job()
    assert (summary.rows, summary.failed) == (FILES, 0)
    assert summary.bound.changed_at_most <= BOUND


def test_a_file_that_changes_before_a_revisit_is_no_evidence(
    job, images, pixels, scores, monkeypatch
):
    files = images(0, 10)
    write_files(Path("in"), files)
    job(is_fixed=True, audit_rate=0)
    first, prove_bound = min(files), Passes.prove_bound
    own = scores[0, int(first[-6:-4])]
    other = int(np.abs(scores[0].max(1) - own.max()).argmax())

    def after_a_change(passes):
        Path("in", first).write_bytes(encode(pixels[other]))
        return prove_bound(passes)

    monkeypatch.setattr(Passes, "prove_bound", after_a_change)
    job()
    confidence = read_rows("out.jsonl")[f"in/{first}"]["confidence"]
    assert confidence == pytest.approx(scores[-1, other].max(), abs=1e-3)
    assert sorted(item.audit.is_same_file for item in answers().values()) == [False] + [True] * 9


def test_a_job_that_has_moved_revisits_its_files_where_they_are(job, images, changed, monkeypatch):
    write_files(Path("old/in"), images(5, 10) | {"a.tar": tar_of(images(5, 10))})
    monkeypatch.chdir("old")
    job(is_fixed=True, audit_rate=0)
    monkeypatch.chdir(Path.cwd().rename("../new").resolve())
    assert (job().failed, changed()) == (0, 0)


@can_decode
def test_rows_that_a_gpu_decoded_are_uncertain_even_at_the_last_exit(
    job, stand_in, certified, pixels
):
    gpu, files = stand_in("cuda-bindings"), jpegs_of(pixels)
    certify_by_hand(certified, (1, 1, 0), bound=BOUND, decoder=codec_name())
    write_files(Path("in"), {f"{n:03}.jpg": files[n % len(files)] for n in range(200)})
    job(is_fixed=True, audit_rate=0)
    expected = [row["class_id"] for row in read_rows("out.jsonl").values()]
    others = [files[next(n for n, top in enumerate(expected) if top != own)] for own in expected]
    gpu.mistakes = dict(zip(files, others, strict=False))

    def changed(**options):
        job(device=0, backend="onnxruntime", decode_on="gpu", **options)
        found = [row["class_id"] for row in read_rows("out.jsonl").values()]
        return np.not_equal(found, expected).sum()

    for first in ({"is_fixed": True, "audit_rate": 0}, {}):
        for path in Path().glob("out.jsonl*"):
            path.unlink()
        wrong = changed(**first)
        assert wrong > 150 if first else wrong <= 20
        gpu.forget()
        assert changed() <= 20
        assert not {*gpu.decoded} & {*files}


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--fixed-thresholds", "--thresholds=0,0,0", "--main-only"])
def test_an_option_opts_out_and_the_summary_says_so(certified, images, changed, option):
    write_files(Path("in"), images(20, 40))
    job = ("in", "--bundle", certified, "--out", "out.jsonl", "--audit-rate", 1, option)
    assert "outside any bound" in run("dfbnet", "classify", *job).stdout
    assert changed() == (0 if option == "--main-only" else 20)


@pytest.mark.slow
def test_on_ray_a_job_audits_and_revisits(certified, images, changed):
    write_files(Path("in"), images(50, 100) | {"a.tar": tar_of(images(50, 100))})
    job = ("in", "--bundle", certified, "--out", "out.jsonl", "--device", "cpu")
    assert classify(*job, "--fixed-thresholds")["bound"] is None
    write_files(Path("in"), {"b.tar": tar_of(images(0))})
    with local_ray() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        summary = classify(*job, "--ray")
    assert (summary["this_run"]["files"], summary["outside_bound"]) == (FILES, False)
    assert summary["this_run"]["read_again"] > 0
    assert changed() / 600 <= summary["bound"]["changed_at_most"] <= BOUND
