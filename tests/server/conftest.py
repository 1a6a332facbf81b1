"""The server's tests run both in one process and with `--workers`."""

import shutil
from functools import partial
from importlib import import_module

import pytest

import helpers


@pytest.fixture(scope="module", params=["alone", "workers"])
def mode(request):
    return request.param


@pytest.fixture
def in_process(mode):
    return partial(helpers.run_in_process, mode)


@pytest.fixture(scope="module")
def serving(mode):
    return partial(helpers.serving, DFBNET_WORKERS="2" if mode == "workers" else "1")


@pytest.fixture
def replace_model(shared, own_bundle):
    """Puts a model for larger images and four classes in the place of `own_bundle`'s."""
    other = shared("other", lambda folder: import_module("networks").export_other_model(folder))
    return partial(shutil.copytree, other / "bundle", own_bundle, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def browser():
    from chromium import CHROMIUM, OFFLINE
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


def pytest_itemcollected(item):
    """The quick run has workers through the link in one process, and in test_workers.py."""
    if "serving" in item.fixturenames and item.callspec.params["mode"] == "workers":
        item.add_marker(pytest.mark.slow)
