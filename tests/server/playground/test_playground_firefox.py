"""The playground's main path in Firefox. The other tests run in Chromium."""

import pytest

from firefox import ENTER, firefox_tab
from scripted import writing
from serving import serve
from tiny import tiny_chat

pytestmark = pytest.mark.slow

PLAN = "".join(f"Day {day}\n\n" for day in range(1, 30))


def test_the_tour_typing_heads_and_a_reload_work_in_firefox():
    def idle():
        tab.wait_for('#panes[aria-busy="false"] .pane')

    model = tiny_chat()
    with serve(model) as server, writing(model, "Hello!", PLAN, "Anna.", "Anna."), firefox_tab() as tab:
        tab.resize(390, 720)
        tab.open(server.url)
        idle()
        for step in (1, 2):
            tab.click(f"#tour button:nth-child({step})")
            idle()
        [session] = server.get("/sessions").json()["sessions"]
        assert tab.is_in_view(".above") and tab.evaluate("document.documentElement.scrollWidth") == 390
        assert tab.texts(".above")[0].startswith(f"↑ {session['cache']['evicted']} evicted Hi! My name is Anna")

        tab.resize(1280, 800)
        tab.click("summary")
        tab.wait_for(".layers span")
        assert tab.is_in_view(".rows") and tab.is_in_view(".readout")
        tab.click("#fork")
        tab.wait_for(".pane + .pane")
        idle()
        tab.type(f"What's my name?{ENTER}")
        idle()
        assert tab.texts(".user p")[2::3] == ["What's my name?"] * 2
        assert tab.texts(".assistant p")[2::3] == ["Anna."] * 2
        assert "name" in "".join(tab.texts(".pane + .pane .recall p")) and not tab.texts(".pane:first-child .recall")
        assert tab.is_in_view(".pane + .pane .rows") and tab.is_in_view(".pane + .pane .readout")

        before = tab.texts(".message, .legend")
        tab.open(server.url)
        idle()
        assert tab.texts(".message, .legend") == before
        assert tab.errors == []
