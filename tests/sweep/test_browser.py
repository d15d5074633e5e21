"""Reports in headless Chromium, at a desktop's width and a phone's."""

import csv
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
MARKUP = '=1+<img src="missing.png" onerror="document.title=1"><b>bold</b> ' + "long" * 30

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


def test_a_report_is_readable_self_contained_and_shows_markup_as_text(toy, figures):
    assert toy("N=20,30", f"label={MARKUP}").status == toy("N=20,30", "label=plain").status == 0
    with Path("out/summary.csv").open() as file:
        assert {row["label"] for row in csv.DictReader(file)} == {f"'{MARKUP}", "plain"}
    address = Path("out/report.html").absolute().as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        for width in (1280, 375):
            page, asked = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("request", lambda request, asked=asked: asked.append(request.url))
            page.goto(address)
            assert [url for url in asked if not url.startswith("data:")] == [address]
            assert MARKUP in page.locator("td").all_inner_texts()
            assert (page.title(), page.locator("b").count()) == ("toy", 0)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            shrunk = page.evaluate("[...document.images].map(i => i.width / i.naturalWidth)")
            assert min(shrunk) > 0.44  # type of 10 points is then at least 8 pixels high
            sizes = "all => all.map(e => parseFloat(getComputedStyle(e).fontSize))"
            assert min(page.locator("p, td").evaluate_all(sizes)) >= 13
