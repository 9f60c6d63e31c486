import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open HTML from a file. The page may log no error, open no dialog and ask for nothing else."""
    pages, trouble = [], []

    def show(html, **options):
        path = tmp_path / f"shown{len(pages)}.html"
        path.write_text(html, encoding="utf-8")
        page = browser.new_page(**{"viewport": {"width": 1160, "height": 800}, "offline": True, **options})
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        pages.append(page)
        page.goto(path.as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert trouble == []


@pytest.fixture
def drawn(diagnose, tmp_path):
    """Run a program, and give its gravest finding and its page."""

    def drawn(source, *options):
        diagnosis = diagnose(source, "--html", "report.html", *options)
        assert diagnosis.findings, diagnosis.err
        return diagnosis.findings[0], (tmp_path / "report.html").read_text(encoding="utf-8")

    return drawn
