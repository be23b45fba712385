"""Fixtures for tests in real headless Chromium. They skip without Playwright or a `chromium` on PATH."""

import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    """For a module and not the session: Playwright holds the thread's event loop, which other tests may need."""
    api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=QUIET, timeout=120_000)
        yield launched
        launched.close()


@pytest.fixture
def tab(browser):
    """Opens a URL or a file. The test fails on a console error, or on a request for anything outside.

    Those are collected in the page's `problems`, from which a test removes the ones that it expects.
    """
    pages = []

    def opened(target, **options):
        url = target.as_uri() if isinstance(target, Path) else target
        page = browser.new_context(**options).new_page()
        page.set_default_timeout(60_000)
        page.problems = problems = []
        pages.append(page)

        def is_outside(other):
            return other != url if isinstance(target, Path) else urlsplit(other)[:2] != urlsplit(url)[:2]

        def refuse(route):
            problems.append(f"outside request: {route.request.url}")
            route.abort()

        page.context.route(is_outside, refuse)
        page.on("console", lambda message: message.type == "error" and problems.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: problems.append(f"exception: {error}"))
        page.goto(url)
        return page

    yield opened
    for page in pages:
        page.context.close()
    assert [problem for page in pages for problem in page.problems] == []
