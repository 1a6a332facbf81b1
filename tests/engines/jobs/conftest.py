"""A folder of images, and batch jobs that run in this process."""

import gzip
from contextlib import closing
from pathlib import Path

import pytest

from dfbnet.engines.jobs import tables
from dfbnet.engines.jobs.backlog import Backlog
from dfbnet.engines.jobs.destination import Destination
from dfbnet.engines.jobs.job import run_job
from dfbnet.engines.jobs.labeller import LabelSettings
from dfbnet.engines.jobs.local_labeller import LocalLabeller
from dfbnet.engines.model import Model
from dfbnet.engines.runtime import image_stream
from dfbnet.engines.sources.listing import WithColumn, find_sources
from helpers import encode
from stored_images import tar_of, write_files

MIXED = (0.45, 0.4, 0.5)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def files(pixels):
    return {f"{number:02}.png": encode(image) for number, image in enumerate(pixels)}


@pytest.fixture
def images(tmp_path, files):
    return write_files(Path("images"), files)


@pytest.fixture(scope="module")
def twins(files, scores):
    """Two images of one size, and what the first exit says of each."""
    size, sure = max(map(len, files.values())), scores[0].max(1)
    contents = [content.ljust(size, b"x") for content in files.values()]
    return [(contents[n], pytest.approx(sure[n], abs=1e-3)) for n in (sure.argmin(), sure.argmax())]


@pytest.fixture
def rejected(twins):
    """A shard whose members are all the first twin; and it with the second in place of some."""
    members = {f"{number:02}.png": twins[0][0] for number in range(70)}
    good = gzip.compress(tar_of(members), 0)
    other = dict.fromkeys(["00.png", "extra.png"], twins[1][0])
    return good, gzip.compress(tar_of(other | members | other), 0)[:-8] + good[-8:]


@pytest.fixture
def job(bundle, known_costs, monkeypatch):
    """Runs a job in this process, and on threads, which start sooner."""
    monkeypatch.setattr(image_stream, "HAS_SHARED_MEMORY", False)

    def start(
        *names, out="out.jsonl", folder=bundle, thresholds=MIXED, top_k=2, audit_rate=0, column=None
    ):
        model = Model.load(folder, device="cpu", thresholds=thresholds)
        manifest = model.bundle.manifest.model_copy(update={"thresholds": model.thresholds})
        settings = LabelSettings(top_k, audit_rate, decoders=None, is_remote=False, column=column)
        sources = [
            source for name in names for source in find_sources(WithColumn(str(name), column))
        ]
        with closing(LocalLabeller(model, (), settings)) as labeller:
            layout = tables.Layout(manifest, manifest.version, top_k)
            return run_job(sources, Destination.at(out), layout, labeller)

    return start


@pytest.fixture
def interrupted(job, monkeypatch):
    """Runs a job until its first group of files is done."""

    def start(*names, **options):
        finish = Backlog.finish

        def and_stop(backlog, outcomes):
            finish(backlog, outcomes)
            backlog.wait_for_listing(60)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Backlog, "finish", and_stop)
            job(*names, **options)

    return start
