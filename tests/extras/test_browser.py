import shutil

import pytest
from playwright.sync_api import sync_playwright

import capt_ray
from tests.stored.examples import HTML_INJECTION_TEXT

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


@pytest.mark.parametrize("width", [1280, 375])
def test_report_loads_offline_fits_the_viewport_and_escapes_row_text(stored, width):
    report_url = f"file://{capt_ray.report(stored / 'sweep')['report']}"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        request_urls = []
        console_messages = []
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(report_url)

        assert page.locator("h2").all_inner_texts()[0] == "Should I ship this model?"
        assert page.locator(".decision").bounding_box()["y"] < 300
        for summary in page.locator("details:not([open]) > summary").element_handles():
            summary.click()
        assert HTML_INJECTION_TEXT in page.locator("article").last.inner_text()
        assert page.title() == "sweep · capt-ray"
        figure_boxes = [figure.bounding_box() for figure in page.locator("figure > svg").all()]
        assert [box["width"] > 250 and box["height"] > 200 for box in figure_boxes] == [True] * 4
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert (request_urls, console_messages) == ([report_url], [])
