"""The server's core, with no transport."""

import asyncio
import subprocess
import sys
import threading

import pytest

from dfbnet.engines import ImageError
from dfbnet.engines.model import Model
from dfbnet.server.core.engine import LocalEngine
from dfbnet.server.core.errors import ClientGoneError, DeadlineError, TooLargeError
from dfbnet.server.core.host import ModelHost
from dfbnet.server.settings import Settings
from helpers import encode, forcing


def ask(model, images, before_stop=lambda: None, **options):
    engine = LocalEngine(ModelHost([model], Settings(bundles=[model.bundle.folder], max_images=3)))

    async def scenario():
        async with engine.running():
            try:
                with engine.admission.admit(0) as reservation:
                    return await engine.classify(images, reservation, **options)
            finally:
                before_stop()
                assert engine.admission.ledger.images == 0

    return asyncio.run(scenario())


def test_images_and_options_go_in_and_answers_come_out(bundle, pixels, scores):
    answers = ask(
        Model.load(bundle), [encode(pixels[0]), b"junk", pixels[1]], thresholds=forcing(1)
    )
    first, bad, last = answers.results
    assert [first.class_id, last.class_id] == scores[1, :2].argmax(axis=1).tolist()
    assert (first.exit, type(bad)) == (2, ImageError)
    assert list(answers.seconds) == ["upload", "decode", "inference"]


def test_the_limit_on_images_holds_for_any_transport(bundle, pixels):
    with pytest.raises(TooLargeError, match="at most 3 images"):
        ask(Model.load(bundle), pixels[:4])


async def leave():
    return True


@pytest.mark.parametrize(
    ("options", "error"),
    [({"deadline": 0.01}, DeadlineError), ({"caller_left": leave}, ClientGoneError)],
)
def test_a_request_ends_at_its_own_deadline_or_with_its_caller(
    bundle, pixels, options, error, known_costs, monkeypatch
):
    model, release = Model.load(bundle), threading.Event()
    run = model.chain.run
    monkeypatch.setattr(model.chain, "run", lambda: release.wait(60) and run())
    with pytest.raises(error):
        ask(model, pixels[:1], release.set, **options)


def test_it_loads_no_web_framework():
    code = (
        "import sys, dfbnet.server.core.engine; print({'fastapi', 'starlette'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
