"""Takes the playground's tour on a running server, and saves the picture that the docs show.

    python benchmarks/playground_picture.py http://127.0.0.1:8000 docs/images/playground.png

It needs Chromium, and the font Inter for the usual look. The picture has latencies, so use a quiet machine.
"""

import argparse
import shutil

from playwright.sync_api import expect, sync_playwright

WIDTH, HEIGHT = 1280, 900
HIDDEN_HEIGHT = "all => Math.max(...all.map((each) => each.scrollHeight - each.clientHeight))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("picture")
    arguments = parser.parse_args()
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}, device_scale_factor=1.5)
        page.goto(arguments.url)
        expect(page.locator(".pane")).to_have_count(1)
        for step in page.locator("#tour button").all():
            step.click()
            expect(page.locator("#panes")).to_have_attribute("aria-busy", "false")
        page.locator("h1").click()  # takes the pointer and the focus off the buttons
        hidden = page.locator(".transcript").evaluate_all(HIDDEN_HEIGHT)
        page.set_viewport_size({"width": WIDTH, "height": HEIGHT + hidden})
        expect(page.locator(".above:visible")).to_have_count(0)
        page.screenshot(path=arguments.picture)


if __name__ == "__main__":
    main()
