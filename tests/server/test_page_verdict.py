"""The page's verdict and figures, for states of the server that a test sets."""

import re
import shutil

import pytest
from chromium import CHROMIUM, expect_verdict, poll_often, watch
from playwright.sync_api import expect

from dfbnet.server.core.history import Period
from dfbnet.server.core.model_info import ModelInfo
from helpers import CAT, certify_by_hand, serving

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


def period(answers, changed=0, watched=None, saved=0.5):
    return Period(
        ended=1,
        version="v",
        answers=[answers, 0, 0, 0],
        saved=saved,
        watched=answers if watched is None else watched,
        audits=answers // 20,
        changed=changed,
        changed_by_class={"<b id=injected>cat</b>": changed} if changed else {},
    ).model_dump()


class Scene:
    """The page, with figures that a test sets. Images still go to the real server."""

    def __init__(self, page, model):
        self.page, self.model, self.periods = page, model, [period(10_000, 100)]
        page.route("**/model", self._describe)
        page.route("**/history", lambda route: route.fulfill(json={"periods": self.periods}))

    def change(self, periods=None, **changes):
        self.periods = self.periods if periods is None else periods
        for key, value in changes.items():
            is_part = isinstance(value, dict) and self.model[key]
            self.model[key] = self.model[key] | value if is_part else value

    def open(self, **changes):
        self.change(**changes)
        self.page.goto("/")
        return self.page

    def _describe(self, route):
        # Through the schema, so that no test rests on figures that a server cannot give.
        route.fulfill(json=ModelInfo.model_validate(self.model).model_dump(mode="json"))


@pytest.fixture(scope="module")
def certified_server(bundle, tmp_path_factory):
    copy = shutil.copytree(bundle, tmp_path_factory.mktemp("page") / "bundle")
    certify_by_hand(copy, (0.0, 0.0, 0.0), bound=0.02)
    with serving(copy) as client:
        yield client


@pytest.fixture(scope="module")
def tab(browser, certified_server):
    size = {"width": 390, "height": 664}
    with browser.new_context(base_url=str(certified_server.base_url), viewport=size) as context:
        page = poll_often(context.new_page())
        yield page, watch(page, certified_server)


@pytest.fixture
def scene(tab, certified_server):
    """It starts within the bound: 1% of 10,000 answers have changed, where 2% may."""
    page, faults = tab
    scene = Scene(page, certified_server.get("/model").json())
    measured = {"disagreement": 0.01, "interval": [0.005, 0.018]}
    scene.change(
        answers=[10_000, 0, 0, 0],
        compute_saved=0.432,
        steering=measured | {"answers": 10_000, "audits": 500},
        audit=measured | {"sampled": 250},
    )
    yield scene
    page.goto("about:blank")
    page.unroute_all(behavior="ignoreErrors")
    seen = faults.copy()
    faults.clear()
    assert seen == []


def flag(recall):
    counts = {"slack": 351, "credit": 75, "kept": 90, "lost": 10}
    return {"label": "cat", "min_recall": 0.95, "recall": recall} | counts


FIXED = {"steering": None, "audit": None}
FLAGS = [{"label": "cat", "above": None, "raised": 90, "found_lost": 3}]
SHADOW = {"answers": [10_000, 0, 0, 0], "changed": 90, "disagreement": 0.009, "compute_saved": 0.61}
PAST = {"disagreement": 0.28, "interval": [0.2, 0.4]}
VERDICTS = {
    "a batch that hangs": ({"step_seconds": 9}, "Warning", "may be frozen"),
    "within the bound": ({}, "OK", "within the error budget"),
    "a flag within its bound": ({"steering": {"flags": [flag(0.97)]}}, "OK", "within"),
    "an audit shows the bound": ({"steering": None}, "OK", "at fixed thresholds"),
    "a few own thresholds": (
        {"steering": {"outside_bound": 9}, "periods": [period(10_009, watched=10_000)]},
        *("OK", "within"),
    ),
    "fixed thresholds": (FIXED, "Not checked", "Nothing checks"),
    "one exit": (
        FIXED | {"exits": 1, "thresholds": [0]},
        *("Not checked", "Every answer is the full model's"),
    ),
    "main only": (FIXED | {"main_only": True}, "Not checked", "Every answer is the full model's"),
    "just restarted": ({"answers": [0] * 4, "periods": []}, "Not checked", "no traffic yet"),
    "no audit yet": ({"steering": {"audits": 0}}, "Not checked", "Too few"),
    "within the slack": ({"steering": {"answers": 300}}, "Not checked", "Too few"),
    "no bound": ({"steering": None, "certificate": None}, "Not checked", "No bound"),
    "a bound on accuracy": (
        {"steering": None, "certificate": {"risk": "accuracy_loss"}},
        *("Not checked", "No bound"),
    ),
    "too few audits for fixed thresholds": (
        {"steering": None, "audit": {"interval": [0, 0.3]}},
        *("Not checked", "do not show"),
    ),
    "a flag with no budget": ({"steering": None, "flags": FLAGS}, "Not checked", "recall"),
    "own thresholds lately": (
        {"steering": {"outside_bound": 500}, "periods": [period(9500), period(500, watched=0)]},
        *("Not checked", "own thresholds are outside the bound"),
    ),
    "just past the bound": ({"steering": {"disagreement": 0.021}}, "Warning", "More answers have"),
    "surely past the bound": ({"steering": PAST}, "Problem", "More answers have changed"),
    "past it with no budget": ({"steering": None, "audit": PAST}, "Problem", "More answers have"),
    "past it lately": (
        {"periods": [period(50_000), period(4500), period(500, 140)]},
        *("Warning", "Lately, more answers"),
    ),
    "past it long ago": ({"periods": [period(500, 140), period(50_000)]}, "OK", "within"),
    "a flag past its bound": ({"steering": {"flags": [flag(0.9)]}}, "Warning", "recall of cat"),
    "a flag always lost": ({"steering": {"flags": [flag(0)]}}, "Warning", "recall of cat"),
    "an empty budget": ({"steering": {"alarm": True}}, "Problem", "has run out"),
    "savings that fell": (
        {"periods": [period(9000), period(1000, saved=0.1)]},
        *("Warning", "savings have fallen"),
    ),
    "shadow": ({"shadow": SHADOW}, "What-if", "Shadow mode"),
    "shadow past the bound": (
        FIXED | {"shadow": SHADOW | {"disagreement": 0.28}},
        *("Warning", "Shadow mode: every answer is the full model's. More answers would have"),
    ),
}


@pytest.mark.parametrize(("changes", "state", "words"), VERDICTS.values(), ids=list(VERDICTS))
def test_the_verdict_is_ok_only_if_the_figures_show_it(scene, changes, state, words):
    expect_verdict(scene.open(**changes), state, words)


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("model", None, "down or frozen"),
        ("history", 502, "cannot be read"),
        ("health/ready", 503, "not ready"),
    ],
)
@pytest.mark.slow
def test_a_server_in_trouble_is_a_problem_until_it_recovers(scene, path, status, words):
    def fail(route):
        error = {"error": {"message": "the back end hangs"}}
        return route.fulfill(status=status, json=error) if status else route.abort()

    expect_verdict(page := scene.open(), "OK", "within")
    page.route(f"**/{path}", fail)
    expect_verdict(page, "Problem", words)
    is_stale = path != "health/ready"
    expect(page.locator("#details")).to_contain_text("out of date" if is_stale else "hangs")
    expect(page.locator("#history .mark")).to_have_text(["out of date" * is_stale] * 4)
    page.unroute(f"**/{path}", fail)
    expect_verdict(page, "OK", "within")
    expect(page.locator("body")).not_to_contain_text("out of date")


@pytest.mark.slow
def test_a_hidden_tab_keeps_no_verdict(scene):
    expect_verdict(page := scene.open(), "OK", "within")
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    expect_verdict(page, "Not checked", "paused")
    page.evaluate("delete document.hidden")
    expect_verdict(page, "OK", "within")


def test_a_phone_shows_the_verdict_first_and_one_figure_for_savings(scene):
    page = scene.open()
    expect(page.locator("#summary")).to_be_in_viewport(ratio=1)
    assert page.locator("#summary").bounding_box()["y"] < page.locator("#drop").bounding_box()["y"]
    expect(page.locator("#summary").get_by_text("save")).to_have_count(1)
    expect(page.locator("#facts")).to_contain_text("saved since this version was loaded43.2%")
    expect(page.locator("#classes")).to_contain_text("<b id=injected>cat</b>about 100")


def test_under_shadow_each_figure_is_a_what_if(scene):
    page = scene.open(shadow=SHADOW, flags=FLAGS, steering={"flags": [flag(0.97)]})
    expect(page.locator("#details")).to_contain_text("0.9% of the answers would have changed")
    expect(page.locator("#facts")).to_contain_text("was loaded61.0%")
    real = page.locator("#facts span").filter(has_not_text="What-if")
    expect(real).to_have_text(["Answers since the server started", "⚑ cat"])
    expect(page.locator("#history .mark")).to_have_text(["what-if"] * 4)
    page.locator("#drop input").set_input_files(CAT)
    expect(page.locator("article .used")).to_contain_text("What-if")


def test_no_chart_of_changes_is_drawn_if_none_are_measured(scene):
    page = scene.open(**FIXED, periods=[period(1000, watched=0)])
    expect(page.locator("#saved-chart")).to_be_visible()
    expect(page.locator("#changed-chart")).to_be_hidden()
    expect(page.get_by_text("Classes that change most")).to_be_hidden()


@pytest.mark.slow
def test_a_tile_follows_the_live_thresholds_and_a_moved_slider_is_outside_the_bound(scene):
    expect_verdict(page := scene.open(thresholds=[0, 0, 0]), "OK", "within")
    page.locator("#drop input").set_input_files(CAT)
    tile = page.locator("article")
    expect(tile.locator(".answered")).to_contain_text("exit 1")
    scene.change(thresholds=[1, 0, 0])
    expect(tile.locator(".answered")).to_contain_text("exit 2")
    expect(tile.locator(".used")).to_have_text(re.compile("At the server's thresholds .*: 1, 0, 0"))
    expect(page.locator("#curl")).not_to_contain_text("thresholds")

    page.get_by_label("Threshold of exit 2").fill("1")
    expect(tile.locator(".used")).to_have_text("At your own thresholds, outside the bound: 1, 1, 0")
    expect(page.locator("#whose")).to_contain_text("outside the bound")
    page.get_by_role("button", name="Follow the server").click()
    expect(tile.locator(".answered")).to_contain_text("exit 2")
    expect(page.locator("body")).not_to_contain_text("outside the bound")
