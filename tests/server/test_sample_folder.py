"""Sampled images are private, have no metadata, and do not stay for ever."""

import asyncio
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.files import cache_folder_for, copy_file
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.engines.model import Model
from dfbnet.engines.sources.sampling import shuffled_images
from dfbnet.export.learner.sample import locate_sample
from dfbnet.server.learning.sampler import TrafficSampler
from dfbnet.server.settings import DAY
from helpers import CAT, encode, eventually, serving
from stored_images import tar_of, write_files

BLOCK = 4096


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def folder(tmp_path):
    return TrafficFolder.within(tmp_path / "sample", "tiny-fp32")


@pytest.fixture
def on_day(monkeypatch):
    now = time.time_ns
    return lambda day: monkeypatch.setattr(time, "time_ns", lambda: now() + day * DAY * 10**9)


@pytest.fixture
def start(folder, pixels):
    """Keeps images for 30 days, and returns the names of those that are there when it stops."""

    def run(new=0, blocks=100):
        samples = TrafficSampler(folder, blocks * BLOCK, 0.01, True, 30 * DAY)
        for image in pixels[:new]:
            samples.offer(lambda image=image: encode(image), 1, b"scores")
        samples.close()
        return sorted(path.name for path in folder.path.glob("sample-*"))

    return run


def mode(path):
    return path.stat().st_mode & 0o777


def git_would_add(folder):
    subprocess.run(["git", "init", "-q", folder], check=True)
    command = ["git", "-C", folder, "add", "--dry-run", "."]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_served_image_is_private_ignored_and_bare(bundle, folder, pixels, tmp_path, in_process):
    async def scenario(client):
        content = encode(pixels[0], "JPEG", comment="12 Elm Street")
        await client.post("/classify?thresholds=1,1,0", content=content)
        await asyncio.sleep(0.05)

    in_process(Model.load(bundle), scenario, learn=folder.path.parent, external_learner=True)
    (image,) = folder.path.glob("*.jpeg")
    assert image.read_bytes() == encode(pixels[0], "JPEG")
    assert {mode(path) for path in (folder.path.parent, folder.path, folder.state)} == {0o700}
    assert mode(image) == mode(folder.scores_of(image)) == 0o600
    (tmp_path / "sample" / "mine").touch()
    assert git_would_add(tmp_path / "sample") == "add 'mine'\n"


def test_a_folder_that_was_removed_comes_back_private(folder, pixels):
    samples = TrafficSampler(folder, 100 * BLOCK, 1, False)
    shutil.rmtree(folder.path.parent)
    samples.offer(lambda: encode(pixels[0]), 1, b"")
    samples.close()
    assert (len([*folder.path.glob("*.png")]), mode(folder.path)) == (1, 0o700)
    assert not git_would_add(folder.path.parent)


def test_copies_are_private_too(start, folder, tmp_path):
    (name,) = start(1)
    copy_file(folder.path / name, copy := cache_folder_for("learning", tmp_path) / "photos" / name)
    (tmp_path / "a.tar").write_bytes(tar_of({"cat.png": CAT.read_bytes()}))
    (image,) = shuffled_images(tmp_path / "a.tar")
    unpacked = Path(image.location)
    for file, parent in ((copy, copy.parents[1]), (unpacked, unpacked.parents[1])):
        assert (mode(file), mode(parent)) == (0o600, 0o700)
        assert not git_would_add(parent)


def test_a_learner_of_another_user_is_told_why(start, folder, monkeypatch):
    start(1)
    monkeypatch.setattr(os, "access", lambda path, _: path != folder.path)
    with pytest.raises(DfbnetError, match="under the server's user ID"):
        locate_sample(folder.path.parent, "tiny-fp32")


@pytest.mark.slow
def test_an_image_expires_with_no_traffic(bundle, folder, pixels):
    options = ("--sample-folder", folder.path.parent, "--sample-rate", 1)
    with serving(bundle, *options, DFBNET_SAMPLE_DAYS=str(3 / DAY)) as client:
        client.post("/classify?thresholds=1,1,0", content=encode(pixels[0]))
        eventually(lambda: any(folder.path.glob("*.png")))
        eventually(lambda: not any(folder.path.rglob("*sample-*")))


def test_each_image_has_its_own_age(start, on_day):
    first = start(2)
    on_day(20)
    both = start(1)
    assert both[:2] == first
    on_day(31)
    assert start() == both[2:]


def test_a_sample_that_has_expired_fills_again(folder, pixels, on_day):
    samples = TrafficSampler(folder, 4 * BLOCK, 0.01, True, 30 * DAY)
    for _ in range(30):
        samples.offer(lambda: encode(pixels[0]), 1, b"")
    eventually(lambda: samples.chance == 0.01 and not samples._backlog)
    on_day(31)
    samples.expire()
    samples.close()
    assert (samples.is_empty, samples.chance) == (True, 1)


def test_files_that_only_look_like_images_are_never_evicted_or_expired(start, folder, on_day):
    old = "sample-1700000000000000000"
    write_files(folder.path, {f"{old}.json": b"labels", ".gitignore": b"!labels"})
    start(1)
    write_files(folder.path, {f"{old}.png": CAT.read_bytes()})
    start(5, blocks=4)
    on_day(31)
    assert start() == [f"{old}.json", f"{old}.png"]
    assert (folder.path / ".gitignore").read_text().split() == ["!labels", "*"]


def test_what_a_replica_of_an_earlier_release_adds_expires_too(start, folder, on_day):
    start()
    (image := folder.image_path(time.time_ns(), "png")).write_bytes(CAT.read_bytes())
    assert (start(), mode(image)) == ([image.name], 0o600)
    on_day(31)
    assert start() == []


def test_an_image_that_the_user_restores_with_its_times_is_theirs(start, folder, on_day):
    start()
    kept = time.time_ns() - DAY * 10**9
    (image := folder.image_path(kept, "png")).write_bytes(CAT.read_bytes())
    os.utime(image, ns=(kept, kept))
    start()
    on_day(31)
    assert start() == [image.name]


@pytest.mark.parametrize("kind", ["BMP", "JPEG"])
def test_a_large_upload_is_kept_smaller_and_empties_nothing(folder, pixels, kind):
    large = np.random.default_rng(0).integers(0, 128, (600, 900, 3), np.uint8)
    large[:300] += 128
    upload = encode(large, kind, quality=100, subsampling=0)
    samples = TrafficSampler(folder, 3 * len(upload) + 8 * BLOCK, 0.01, True)
    small = [*map(encode, pixels)]
    for content in (*small, *[upload] * 3):
        samples.offer(lambda content=content: content, len(content), b"scores")
    samples.close()
    images = sorted(folder.path.glob("sample-*"))
    assert ([path.read_bytes() for path in images[:-3]], samples.chance) == (small, 1)
    for path in images[-3:]:
        with Image.open(path) as image:
            assert image.width / image.height == pytest.approx(1.5, abs=0.01)
            halves = np.array_split(np.asarray(image), 2)
        assert [half.mean() for half in halves] == pytest.approx([191.5, 63.5], abs=1)
        assert not folder.scores_of(path).exists()
