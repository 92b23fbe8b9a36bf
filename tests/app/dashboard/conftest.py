import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)
# Timeouts only end a broken test.
_PATIENCE = 60_000


def launch_chromium(playwright):
    found = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert found, "the browser tests need chromium on PATH"
    return playwright.chromium.launch(executable_path=found, args=_FLAGS)


@pytest.fixture
def sim(stack):
    """A module's `stack` is a gateway and an engine. The reset comes once the last test's jobs have ended."""
    stack[1].reset()
    return stack[1]


@pytest.fixture
def web(stack, sim):
    return stack[0]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=_PATIENCE)
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture
def new_page(browser):
    """Opens a page of a fresh browser. The test fails if a script throws or the page's policy is broken."""
    contexts, faults = [], []

    def open_page(web, **options):
        contexts.append(context := browser.new_context(base_url=web.url, **options))
        context.set_default_timeout(_PATIENCE)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
