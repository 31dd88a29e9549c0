"""The machine's own Chromium, headless, and pages that may talk to one origin only."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.harness import TIMEOUT_S

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-lcd-text",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("There is no `chromium` on PATH.")
    expect.set_options(timeout=1000 * TIMEOUT_S)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        yield browser


@contextmanager
def page_of(browser, origin, secret, **options):
    """On leaving, it must have asked nobody else, put `secret` in no URL, and had no error of its own."""
    urls, errors = [], []

    def note(message):
        # Refusals and broken connections are what some tests are about.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    with browser.new_context(reduced_motion="reduce", **options) as context:
        context.set_default_timeout(1000 * TIMEOUT_S)
        page = context.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", note)
        yield page
    assert errors == []
    assert [url for url in urls if not url.startswith(f"{origin}/") or secret in url] == []
