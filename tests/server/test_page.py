"""The page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import edit_manifest, encode, serving

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_dropped_image_follows_the_sliders(own_bundle, pixels, scores):
    labels = [f"<b id=injected>{index}</b>" for index in range(6)]
    edit_manifest(own_bundle, labels=labels, thresholds=[0, 0, 0])
    name = "<img src=x id=injected>.png"
    with serving(own_bundle, "--api-key", "sesame") as client, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page()
        faults, addresses = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
        page.goto(str(client.base_url))
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Use it").click()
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
        card, bad = page.locator("article").nth(0), page.locator("article").nth(1)
        expect(card.locator(".label")).to_have_text(labels[scores[0, 0].argmax()])
        expect(card.locator(".file")).to_have_text(name)
        expect(card.locator(".skipped")).to_have_count(2)
        expect(card.locator(".time")).to_contain_text("ms through every exit")
        expect(bad).to_contain_text("not an image")

        for number, answered in [(1, "exit 2"), (2, "exit 3"), (3, "fused")]:
            page.get_by_label(f"Threshold of exit {number}").fill("1")
            expect(card.locator(".answered span")).to_have_text(answered)
        expect(card.locator(".label")).to_have_text(labels[scores[:, 0].mean(axis=0).argmax()])
        expect(page.locator("#injected")).to_have_count(0)
        assert faults == []
        assert all(address.startswith(str(client.base_url)) for address in addresses)
