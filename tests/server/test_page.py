"""The page, in Chromium."""

import json
import os
import shutil
import signal

import pytest
from chromium import CHROMIUM, expect_verdict, poll_often, watch
from playwright.sync_api import expect

from helpers import CAT, add_cuts, certify_by_hand, edit_manifest, encode, eventually, serving

KEY = "sésame\N{RIGHT SINGLE QUOTATION MARK}s"


pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use it").click()


def test_a_dropped_image_follows_the_sliders(browser, own_bundle, pixels, scores):
    labels = [f"<b id=injected>{index}</b>" for index in range(6)]
    edit_manifest(own_bundle, labels=labels, thresholds=[0, 0, 0])
    name = "<img src=x id=injected>.png"
    with serving(own_bundle, "--api-key", "sesame") as client:
        page = browser.new_page()
        faults = watch(page, client)
        page.goto(str(client.base_url))
        give_key(page, "sesame")
        expect(page.locator("#about")).to_contain_text("tiny-fp32")

        dropped = page.evaluate_handle(
            """files => {
                const transfer = new DataTransfer();
                for (const [name, bytes] of files)
                    transfer.items.add(new File([new Uint8Array(bytes)], name));
                return transfer;
            }""",
            [[name, list(encode(pixels[0]))], ["notes.txt", list(b"words")]],
        )
        page.dispatch_event("body", "drop", {"dataTransfer": dropped})
        tile, bad = page.locator("article").nth(0), page.locator("article").nth(1)
        expect(tile.locator(".label")).to_have_text(labels[scores[0, 0].argmax()])
        expect(tile.locator(".file")).to_have_text(name)
        expect(tile.locator(".skipped")).to_have_count(2)
        expect(tile.locator(".time")).to_contain_text("ms through every exit")
        expect(bad).to_contain_text("not an image")

        for number, answered in [(1, "exit 2"), (2, "exit 3"), (3, "fusion")]:
            page.get_by_label(f"Threshold of exit {number}").fill("1")
            expect(tile.locator(".answered span")).to_have_text(f"✓ {answered} answered")
        expect(tile.locator(".label")).to_have_text(labels[scores[:, 0].mean(axis=0).argmax()])
        expect(page.locator("#injected")).to_have_count(0)
        assert faults == []


@pytest.mark.slow
def test_the_page_follows_the_server_through_trouble(browser, own_bundle):
    edit_manifest(own_bundle, thresholds=[0, 0, 0])
    with serving(own_bundle, "--api-key", "sesame", "--path-prefix", "/vision") as client:
        page = poll_often(browser.new_page())
        page.goto(f"{client.base_url}/vision")
        give_key(page, "sesame")
        page.locator("#drop input").wait_for()
        page.locator("#drop input").set_input_files(CAT)
        tile, typed = page.locator("article"), page.get_by_label("Type the value for exit 1")
        expect(tile.locator(".answered")).to_contain_text("exit 1")
        expect(page.locator("#verdict")).to_have_text("Nothing checks whether answers change.")
        assert client.get("/model", headers={"X-API-Key": "sesame"}).json()["answers"] == [0] * 4

        edit_manifest(own_bundle, thresholds=[1, 0, 0])
        os.kill(client.server.pid, signal.SIGHUP)
        expect(typed).to_have_value("1")
        expect(tile.locator(".answered")).to_contain_text("exit 2")

        os.kill(client.server.pid, signal.SIGSTOP)
        try:
            expect_verdict(page, "Problem", "down or frozen")
        finally:
            os.kill(client.server.pid, signal.SIGCONT)
        expect_verdict(page, "Not checked", "Nothing checks")

        page.route("**/vision/{model,classify}*", lambda route: route.abort())
        typed.fill("0.0125")
        expect(page.locator("#problem")).to_contain_text("does not answer")
        expect(tile).to_have_attribute("aria-busy", "true")
        expect(tile.locator(".answered")).to_contain_text("exit 2")
        page.unroute_all()
        expect(tile.locator(".answered")).to_contain_text("exit 1")
        expect(tile).to_have_attribute("aria-busy", "false")

        curl = page.locator("#curl").inner_text()
        assert f"'{client.base_url}/vision/classify?thresholds=0.0125,0,0'" in curl
        assert "sesame" not in curl
        tile.get_by_label("Remove").click()
        expect(tile).to_have_count(0)


@pytest.mark.slow
def test_the_operator_sees_the_history_and_the_live_thresholds(browser, own_bundle, pixels, scores):
    edit_manifest(own_bundle, labels=[f"<b id=injected>{index}</b>" for index in range(6)])
    certify_by_hand(own_bundle, (0.02, 0.02, 0.0))
    hard = pixels[(scores[0].argmax(axis=1) != scores[2].argmax(axis=1)).argmax()]
    with serving(own_bundle, "--max-disagreement", 0.05, "--audit-rate", 1) as client:

        def send():
            client.post("/classify/batch", files=[("file", encode(hard))] * 5).raise_for_status()

        page = poll_often(browser.new_page())
        faults = watch(page, client)
        page.goto(str(client.base_url))
        first, second = (page.get_by_label(f"Type the value for exit {n}") for n in (1, 2))
        expect(first).to_have_value("0.02")
        send()
        expect(page.locator("#details")).to_contain_text("an estimate from 5 audits")
        expect_verdict(page, "Not checked", "Too few answers")
        # An audited image gets the full model's answer.
        expect(page.locator("#details")).to_contain_text("about 0% have changed")
        expect(first).to_have_value(f"{client.get('/model').json()['thresholds'][0]:.7g}")
        expect(first).not_to_have_value("0.02")

        second.fill("0.5")
        touched = first.input_value()
        certify_by_hand(own_bundle, (0.03, 0.02, 0.0))
        os.kill(client.server.pid, signal.SIGHUP)
        eventually(lambda: "Reloaded" in client.server.log.read_text())
        send()
        version = client.get("/model").json()["version"]
        expect(page.locator("#versions")).to_contain_text(version)
        expect(first).to_have_value(touched)

        page.reload()
        expect(page.locator("#versions")).to_contain_text("at answer 5")
        expect(page.locator("#history canvas")).to_have_count(3)
        expect(page.locator("#injected")).to_have_count(0)
        assert faults == []


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle, "--api-key", KEY, "--thresholds", "0,0,0") as client:
        yield client


@pytest.fixture
def phone(browser, server):
    """The page on a small screen, with the key given."""
    with browser.new_context(viewport={"width": 390, "height": 664}) as context:
        page = poll_often(context.new_page())
        faults = watch(page, server)
        page.goto(str(server.base_url))
        give_key(page, KEY)
        page.locator("#drop").wait_for()
        yield page
        assert faults == []


def drop_paths(page, *paths):
    """As from a file manager, which can also drop a folder."""
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 150, "y": 150, "data": data})


@pytest.mark.slow
def test_a_folder_or_a_renamed_file_holds_up_no_tile(phone, tmp_path):
    drop_paths(phone, tmp_path, image := shutil.copy(CAT, tmp_path / "cat.png"))
    folder, tile = phone.locator("article").nth(0), phone.locator("article").nth(1)
    expect(folder).to_contain_text("a folder")
    expect(tile.locator(".answered")).to_contain_text("exit 1")
    image.rename(tmp_path / "renamed.png")
    phone.get_by_label("Threshold of exit 1").fill("1")
    expect(tile.locator(".answered")).to_contain_text("exit 2")


@pytest.mark.parametrize(
    ("reply", "message", "is_tried_again"),
    [
        ({"status": 413, "body": "<h1>Too large</h1>"}, "A proxy answered 413", False),
        ({"status": 200, "body": "<h1>Sign in</h1>"}, "A proxy answered 200", False),
        ({"status": 403, "json": {"error": "no"}}, "A proxy answered 403", False),
        ({"status": 502, "body": "<h1>Bad gateway</h1>"}, "A proxy answered 502", True),
        ({"status": 503, "json": {"error": {"message": "Too late"}}}, "Too late", True),
        (None, "does not answer", True),
    ],
)
@pytest.mark.slow
def test_an_image_that_gets_no_answer_says_why_and_holds_up_no_tile(
    phone, reply, message, is_tried_again
):
    def as_a_proxy(route):
        if len(route.request.post_data_buffer) < 1000:
            return route.continue_()
        return route.fulfill(**reply) if reply else route.abort()

    phone.route("**/classify*", as_a_proxy)
    small = {"name": "small.pgm", "mimeType": "", "buffer": b"P5 1 1 255 \x80"}
    large = {"name": "large.png", "mimeType": "", "buffer": CAT.read_bytes()}
    phone.locator("#drop input").set_input_files([large, small])
    refused, tile = phone.locator("article").nth(0), phone.locator("article").nth(1)
    expect(tile.locator(".answered")).to_contain_text("exit 1")
    expect(refused).to_contain_text(message)
    expect(refused).to_have_attribute("aria-busy", str(is_tried_again).lower())
    phone.unroute_all()
    if is_tried_again:
        expect(refused.locator(".answered")).to_contain_text("exit 1")
        expect(refused).not_to_contain_text(message)


@pytest.mark.slow
def test_a_new_tile_comes_into_sight(phone):
    phone.locator("#drop input").set_input_files(CAT)
    expect(phone.locator("article .answered")).to_be_visible()
    expect(phone.locator("article")).to_be_in_viewport(ratio=1)


@pytest.mark.slow
def test_arrow_keys_nudge_a_threshold_and_any_value_can_be_typed(phone):
    typed = phone.get_by_label("Type the value for exit 1")
    typed.fill("0.5")
    typed.press("ArrowUp")
    expect(phone.locator("#curl")).to_contain_text("=0.501,0,0")
    for value in ("0.99995", "1.5", ""):
        typed.fill(value)
        expect(typed).to_have_attribute("aria-invalid", str(value != "0.99995").lower())
        expect(phone.locator("#curl")).to_contain_text("=0.99995,0,0")


@pytest.mark.slow
def test_a_key_with_curly_quotes_is_a_wrong_key(phone):
    phone.reload()
    give_key(phone, "\N{LEFT DOUBLE QUOTATION MARK}sesame\N{RIGHT DOUBLE QUOTATION MARK}")
    expect(phone.locator("#problem")).to_contain_text("Wrong key. It has a character outside ASCII")


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.slow
def test_the_api_pages_work_offline_as_they_are_prefilled(browser, bundle, is_guarded):
    options = ("--api-key", "sesame", "--path-prefix", "/vision") if is_guarded else ()
    with serving(bundle, *options) as client:
        page, base = browser.new_page(), f"{client.base_url}{'/vision' * is_guarded}"
        faults = watch(page, client)
        page.goto(f"{base}/redoc")
        page.get_by_placeholder("Search...").fill("batch")
        expect(page.locator("[data-role='search:results']")).to_contain_text("Classify Batch")

        page.goto(f"{base}/docs")
        if is_guarded:
            page.get_by_role("button", name="Authorize").click()
            page.locator(".auth-container input").fill("sesame")
            page.locator(".auth-container .authorize").click()
            page.locator(".auth-container .btn-done").click()
        route = page.locator(".opblock-post").first
        route.locator(".opblock-summary-control").click()
        route.get_by_role("button", name="Try it out").click()
        expect(route.locator(".parameter__name", has_text="top_k")).to_have_count(1)
        form, text, raw = "multipart/form-data", "application/json", "application/octet-stream"
        for kind in (form, text, raw, text, form):
            route.get_by_label("Request content type").select_option(kind)
            if kind != text:
                route.locator("input[type=file]").set_input_files(CAT)
            with page.expect_response(f"{base}/classify*") as sent:
                route.get_by_role("button", name="Execute").click()
            assert sent.value.request.header_value("content-type").startswith(kind)
            assert sent.value.status == 200
            expect(route.locator(".live-responses-table")).to_contain_text('"class_id"')
        assert faults == []


@pytest.mark.slow
def test_a_tile_shows_the_tags_and_the_traffic_counts_a_flag(browser, tagger, pixels):
    index = int((tagger.raised[2].sum(axis=1) > 1).argmax())
    raised = sorted(tagger.raised[2, index].nonzero()[0], key=lambda n: -tagger.scores[2, index, n])
    labels = [f"<i>{number}</i>" for number in range(6)]
    task = json.loads((tagger.bundle / "manifest.json").read_text())["task"]
    task["flags"] = [{"class_id": int(raised[0])}]
    edit_manifest(tagger.bundle, labels=labels, task=task, thresholds=[1, 1, 0])
    with serving(tagger.bundle) as client:
        page = browser.new_page()
        page.goto(str(client.base_url))
        expect(page.locator("#facts")).to_contain_text(f"⚑ {labels[raised[0]]}")
        file = {"name": "a.png", "mimeType": "image/png", "buffer": encode(pixels[index])}
        page.locator("#drop input").set_input_files([file])
        expect(page.locator("article .label")).to_have_text(", ".join(labels[n] for n in raised))


def test_a_tile_shows_a_filters_outputs_or_an_answers_side_of_the_cut(
    browser, filtering, own_bundle, pixels
):
    index = int(filtering.kept.argmax())
    edit_manifest(filtering.bundle, name="filter", thresholds=[1, 1, 0])
    add_cuts(own_bundle, 0.999)
    with serving(filtering.bundle, own_bundle) as client:
        faults = watch(page := browser.new_page(), client)
        page.goto(str(client.base_url))
        expect(page.locator("#facts")).to_contain_text("⚑ kept")
        file = {"name": "a.png", "mimeType": "image/png", "buffer": encode(pixels[index])}
        page.locator("#drop input").set_input_files([file])
        label, details = page.locator("article .label"), page.locator("article .top")
        expect(label).to_have_text("kept")
        expect(details).to_contain_text(f"{filtering.outputs[index, 0]:.4g}")
        expect(details).to_contain_text("4 numbers")
        page.get_by_label("Threshold of exit 1").fill("0")
        expect(label).to_have_text("dropped")
        expect(details).to_contain_text("none, as it left early")
        page.locator("#models").select_option("tiny-fp32")
        expect(label).to_contain_text(", not accepted")
        assert faults == []
