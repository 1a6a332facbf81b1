"""The server's core, with no transport."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref

import pytest

from dfbnet.engines import ImageError
from dfbnet.engines.model import Model
from dfbnet.server.core import inputs
from dfbnet.server.core.errors import ClientGoneError, DeadlineError, TooLargeError
from helpers import encode, forcing, running_service


@pytest.fixture
def ask(mode):
    async def scenario(model, images, before_stop=lambda: None, deadline=30, **options):
        async with running_service(model, mode, max_images=3, deadline=deadline) as service:
            try:
                with service.admission.admit(0) as reservation:
                    return await service.classify(images, reservation, **options)
            finally:
                before_stop()
                assert service.admission.queue.held() == (0, 0)

    return lambda *arguments, **options: asyncio.run(scenario(*arguments, **options))


def test_images_and_options_go_in_and_answers_come_out(ask, bundle, pixels, scores):
    result = ask(Model.load(bundle), [encode(pixels[0]), b"junk", pixels[1]], thresholds=forcing(1))
    first, bad, last = result.answers
    assert [first.class_id, last.class_id] == scores[1, :2].argmax(axis=1).tolist()
    assert (first.exit, type(bad)) == (2, ImageError)
    assert list(result.seconds) == ["upload", "decode", "inference"]


def test_the_limit_on_images_holds_for_any_transport(ask, bundle, pixels):
    with pytest.raises(TooLargeError, match="at most 3 images"):
        ask(Model.load(bundle), pixels[:4])


async def leave():
    return True


@pytest.mark.parametrize(
    ("options", "error"),
    [({"deadline": 0.01}, DeadlineError), ({"caller_left": leave}, ClientGoneError)],
)
def test_a_request_ends_at_its_deadline_or_with_its_caller(
    ask, bundle, pixels, options, error, known_costs, monkeypatch
):
    model, release = Model.load(bundle), threading.Event()
    run = model.chain.run
    monkeypatch.setattr(model.chain, "run", lambda: release.wait(60) and run())
    with pytest.raises(error):
        ask(model, pixels[:1], release.set, **options)


def test_it_loads_no_web_framework():
    code = (
        "import sys, dfbnet.server.core.service; print({'fastapi', 'starlette'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_no_images_give_no_answers(ask, bundle):
    assert ask(Model.load(bundle), []).answers == []


def test_good_images_go_to_the_chain_together(ask, bundle, pixels, known_costs):
    model = Model.load(bundle)
    ask(model, [encode(pixels[0]), b"junk", encode(pixels[1])], thresholds=forcing(0))
    assert model.chain.workspace.launches_by_size[0][:3] == [0, 0, 1]


def test_a_request_that_was_given_up_is_not_decoded(mode, bundle, known_costs, monkeypatch):
    release, decoded = threading.Event(), []

    def to_pixels(image, *_):
        decoded.append(image)
        release.wait(60)

    async def scenario():
        async with running_service(Model.load(bundle), mode, decoders=1, deadline=0.2) as service:
            with service.admission.admit(0) as reservation, pytest.raises(DeadlineError):
                await service.classify([b"first", b"second"], reservation)
            release.set()

    monkeypatch.setattr(inputs, "to_pixels", to_pixels)
    asyncio.run(scenario())
    assert b"second" not in decoded


def test_pixels_are_freed_without_a_collection(ask, bundle, pixels):
    model, image = Model.load(bundle), pixels[0].copy()
    gc.disable()
    try:
        freed = weakref.ref(image)
        ask(model, [image])
        del image
        assert freed() is None
    finally:
        gc.enable()
