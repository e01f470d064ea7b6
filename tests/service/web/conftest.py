import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import PATIENCE, program

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # As on a machine without internet.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Not for the session: Playwright keeps an event loop running in this thread while it lives.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium-browser") or program("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    # Playwright would turn off the cache of whole pages that a person's Back button uses.
    options = {"executable_path": path, "args": _FLAGS, "ignore_default_args": ["--disable-back-forward-cache"]}
    with sync_playwright() as playwright, playwright.chromium.launch(**options) as launched:
        yield launched


# Shared, since each new tab starts processes.
@pytest.fixture(scope="module")
def tab(browser, service):
    with browser.new_context(base_url=service.url, viewport={"width": 1200, "height": 800}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


@pytest.fixture
def page(tab):
    """Fails its test if a script breaks, the content security policy is violated, or another host is asked."""
    faults = []
    own = ("http://127.0.0.1:", "file:", "data:")
    listeners = {
        "pageerror": lambda error: faults.append(error.stack),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        "request": lambda request: request.url.startswith(own) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.context.clear_cookies()
    # Opening the same address again would find the form as this test left it.
    tab.goto("about:blank")
    assert faults == []
