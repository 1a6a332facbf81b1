"""What the tests in a browser share."""

import shutil

from playwright.sync_api import expect

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def poll_often(page):
    """Shortens the wait of `POLL_MS` in page.js, and no other."""
    page.add_init_script("""{
        const wait = setTimeout;
        window.setTimeout = (action, ms) => wait(action, ms === 1500 ? 300 : ms);
    }""")
    return page


def watch(page, client):
    """A list that gets the page's errors, and the address of anything that it asks of others."""
    faults, own = [], (str(client.base_url), "blob:", "data:")
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    return faults


def expect_verdict(page, state, words):
    """As a screen reader has it: in words, and in a live region."""
    status = page.get_by_role("region", name="Verdict").get_by_role("status")
    expect(status).to_contain_text(words)
    expect(status.locator("#state")).to_have_text(state)
