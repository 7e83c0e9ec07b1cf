"""The playground in a headless browser, against real servers: what it shows, and its controls."""

import numpy as np
import pytest
from playwright.sync_api import expect

from browsing import (
    IS_FIREFOX,
    choose,
    expected,
    figure,
    fork,
    idle,
    ignore_end_tokens,
    launch,
    make_chat_model,
    new_chat,
    paste,
    pinned_and_window,
    said,
    say,
    set_reply_length,
    shown,
    visit,
)
from kvkeep.models.load import load_model
from paths import ROOT
from scripted import writing
from serving import serve, wait_until
from tiny import tiny

pytestmark = pytest.mark.slow

SYSTEM = "You are a helpful assistant. Answer briefly."
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </p><script>document.title=2</script>'
PLUGIN = f'''
from typing import Literal
from kvkeep import ScoredPolicy

class Loud(ScoredPolicy):
    """{MARKUP}"""

    name: Literal["loud"] = "loud"
    power: float = 1.0
    label: str = "plain"

    def score(self, entries):
        return entries.values.abs().amax(-1) ** self.power
'''
PYRAMID = ROOT / "examples" / "pyramid_kv.py"


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "loud_playground.py").write_text(PLUGIN)
    plugins = [str(folder / "loud_playground.py"), str(PYRAMID)]
    with serve(load_model(make_chat_model(folder), device="cpu", threads=1), plugin=plugins) as client:
        yield client


@pytest.fixture
def page(browser, server):
    with new_chat(browser, server) as page:
        yield page


def held_by_head(server, session):
    heads = server.get(f"/sessions/{session}/heads").json()["heads"]
    return [{position for span in head["kept"] for position in range(*span)} for head in heads]


def by_heads(held, first):
    """The shades under a scored policy. The last token has been sampled but not read, so no head has it yet."""

    def state(at, length):
        holders = sum(at in own for own in held)
        if at < first:
            return "pinned"
        return "kept" if holders == len(held) or at == length - 1 else "partial" if holders else "evicted"

    return state


def opacities(pane, canvas):
    """The opacities of a canvas in the map of heads, line by line, without the empty lines between layers."""
    read = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return [canvas.width, [...data.filter((_, index) => index % 4 === 3)]];
    }"""
    width, alphas = pane.locator(f"canvas.{canvas}").evaluate(read)
    lines = np.reshape(alphas, (-1, width)) / 255
    return lines[lines.any(axis=1)]


def assert_map_is_the_routes(pane, server, session):
    listing = server.get(f"/sessions/{session}/heads").json()
    length, entries = listing["position"], np.array([head["entries"] for head in listing["heads"]])
    expect(pane.locator(".axis .end")).to_have_text(f"{length:,}")
    mean = f"{entries.mean() + 1e-9:.1f}".removesuffix(".0")  # the page rounds halves up
    expect(pane.locator(".spread")).to_have_text(f"Entries: fewest {entries.min()}, mean {mean}, most {entries.max()}")

    rows = np.split(opacities(pane, "positions"), len(entries))
    for row, own in zip(rows, held_by_head(server, session), strict=True):
        columns = row.shape[1]
        shares = np.isin(np.arange(length), list(own)).repeat(columns).reshape(columns, length).mean(axis=1)
        assert np.abs(row - np.where(shares, 0.2 + 0.8 * shares, 0)).max() < 0.01
    bars = opacities(pane, "entries").reshape(len(entries), -1).mean(axis=1)
    assert bars == pytest.approx(entries / entries.max(), abs=0.02)
    return entries


def test_the_tour_evicts_and_every_character_has_its_positions_shade(page, server):
    for step in page.locator("#tour [data-message]").all():
        step.click()
        idle(page)
    [session] = page.sessions()
    cache = server.get(f"/sessions/{session}").json()["cache"]
    first = len(f"_system\n{SYSTEM}_\n")  # the tokenizer has a token for each byte
    assert cache["policy"] == {"name": "sink", "first": first, "window": 96, "recall": 0}
    assert shown(page) == expected(server, session, pinned_and_window(range(first), 96))
    assert said(page, "system") == [SYSTEM] and said(page, "user")[2] == "What's my name?"
    assert page.locator(".user .evicted:visible").first.inner_text().startswith("Hi! My name")
    assert figure(page, "entries") == f"{first + 96} / {first + 96}"
    assert figure(page, "evicted") == page.locator(".legend .evicted b").inner_text() == str(cache["evicted"])
    assert figure(page, "firstToken").endswith(" ms") and figure(page, "perToken").endswith(" ms")
    assert "<|im_start|>" not in page.locator(".transcript").inner_text()


def test_a_fork_runs_two_policies_and_shows_what_was_recalled(page, server):
    say(page, "The walrus keeps its passport in a teapot.")
    say(page, "Now some filler, which pushes all of that out of the window. " * 3)
    page.locator("#fork").click()
    expect(page.locator(".pane")).to_have_count(2)
    say(page, "Where does the walrus keep its passport?")
    left, right = page.locator(".pane").all()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert said(left, "user") == said(right, "user") and len(said(left, "user")) == 3
    assert left.locator(".message .recalled").count() == 0
    assert "walrus" in "".join(right.locator(".message .recalled").all_text_contents())
    for pane in (left, right):
        assert figure(pane, "evicted") == pane.locator(".legend .evicted b").inner_text()

    choose(right, "h2o", budget=64, first=4, window=16)
    say(page, "And now?")
    original, copy = page.sessions()
    sessions = [server.get(f"/sessions/{session}").json() for session in (original, copy)]
    assert [session["cache"]["policy"]["name"] for session in sessions] == ["sink", "h2o"]
    assert shown(right) == expected(server, copy, by_heads(held_by_head(server, copy), first=4))
    assert figure(right, "evicted") == right.locator(".legend .evicted b").inner_text()

    left.locator(".close").click()
    expect(page.locator(".pane")).to_have_count(1)
    wait_until(lambda: server.get(f"/sessions/{original}").status_code == 404)
    page.locator("#reset").click()
    expect(page.locator(".message")).to_have_count(0)
    wait_until(lambda: server.get(f"/sessions/{copy}").status_code == 404)


def test_what_is_recalled_in_mid_reply_is_shown_and_its_place_is_marked(page, server):
    passage = " ".join(f"Zebra {number} grazes by stone {number * 7}." for number in range(12))
    choose(page, "sink", window=360, recall=150)
    set_reply_length(page, len(passage))
    with writing(server.service.model, "Noted.", "Noted.", passage):
        say(page, passage)
        say(page, "Now some filler, which pushes all of that out of the window. " * 7)
        before = server.metric("reply_recalls_total")
        say(page, 'Quote the text from "Zebra 0 grazes".')
    assert said(page, "assistant")[-1] == passage
    text_before = """all => all.map((mark) => {
        const range = new Range();
        range.setStartAfter(mark.parentElement.firstChild);  // the template's header
        range.setEndBefore(mark);
        return range.toString();
    })"""
    places = list(map(len, page.locator(".assistant sup").evaluate_all(text_before)))
    assert len(places) == server.metric("reply_recalls_total") - before > 0
    for number, place in enumerate(places, 1):  # each has the words that the reply needs next
        copy = page.locator(".message.recall", has=page.get_by_text(f"Recall {number}", exact=True))
        assert passage[place - 4 : place + 12] in copy.inner_text()
    assert page.locator(".user .recalled").first.inner_text().endswith(passage[-20:])
    drawn = shown(page)
    page.reload()
    expect(page.locator(".assistant sup")).to_have_count(len(places))
    assert shown(page) == drawn


def test_the_map_of_heads_follows_turns_forks_and_policies(page, server):
    page.locator("summary").click()
    choose(page, "pyramid-kv", budget=64, first=4, window=8, beta=3)
    say(page, "The lower layer keeps more of this message than the upper one. " * 2)
    [session] = page.sessions()
    entries = assert_map_is_the_routes(page, server, session)
    assert entries[0] > entries[-1]
    assert shown(page) == expected(server, session, by_heads(held_by_head(server, session), first=4))
    assert {state for _, state in shown(page)} == {"pinned", "kept", "partial", "evicted"}

    page.locator(".positions").hover(position={"x": 5, "y": 35})
    expect(page.locator(".readout")).to_have_text(f"Layer 1, head 0: {entries[2]} entries")
    page.locator(".rows").press("ArrowUp")
    expect(page.locator(".readout")).to_have_text(f"Layer 0, head 1: {entries[1]} entries")

    if not IS_FIREFOX:  # Playwright cannot change its theme
        colour = "canvas => canvas.getContext('2d').getImageData(0, 0, 1, 1).data.join()"
        light = page.locator(".positions").evaluate(colour)
        page.emulate_media(color_scheme="dark")
        wait_until(lambda: page.locator(".positions").evaluate(colour) != light)

    page.locator("#fork").click()
    left, right = page.locator(".pane").nth(0), page.locator(".pane").nth(1)
    assert_map_is_the_routes(right, server, session)
    choose(right, "sink", first=4, window=20)
    right.locator(".rebuild").click()
    idle(page)
    assert set(assert_map_is_the_routes(right, server, page.sessions()[1])) == {24}
    say(page, "This makes the stream longer than the map is wide. " * 12)
    assert_map_is_the_routes(left, server, session)


def test_a_map_of_800_heads_of_a_stream_of_billions_is_in_view_on_any_laptop(page):
    heads = [
        {"layer": index // 8, "head": index % 8, "entries": 10**9 + 1, "kept": [[0, 1], [3 * 10**9, 4 * 10**9]]}
        for index in range(800)
    ]
    listing = {"layers": 100, "kv_heads": 8, "position": 4 * 10**9, "heads": heads}
    page.route("**/heads", lambda route: route.fulfill(json=listing))
    page.locator("summary").click()
    say(page, "Hello")
    page.locator(".rows").press("End")
    expect(page.locator(".readout")).to_have_text("Layer 99, head 7: 1,000,000,001 entries")
    expect(page.locator(".cursor")).to_be_in_viewport()

    choose(page, "auto")  # it has the most fields
    for sides in (1, 2):
        for width, height in ((1280, 640), (1280, 800), (1920, 1080), (1024, 768)):
            page.set_viewport_size({"width": width, "height": height})
            for part in page.locator(".positions, .readout, [name=budget], .assistant p").all():
                expect(part).to_be_in_viewport(ratio=0.99)
        if sides == 1:
            fork(page)
    positions = page.locator(".positions").first
    positions.hover(position={"x": 5, "y": positions.bounding_box()["height"] * 0.505})
    expect(page.locator(".readout").first).to_contain_text("Layer 50,")


def test_nothing_is_sent_while_heads_are_listed_and_a_failed_listing_loses_only_the_map(page, server):
    waiting, posts = [], []
    page.route("**/heads", lambda route: waiting.append(route))
    page.on("request", lambda request: request.method != "GET" and posts.append(request))
    choose(page, "h2o", budget=64, first=4)
    page.locator("#message").fill("A message that is long enough for some of it to be evicted.")
    page.locator("#send").click()
    for sent in (1, 2):  # the request that reads the message, and then the one that replies
        wait_until(lambda: page.title() and waiting)  # Playwright runs its handlers only during a call
        for button in ("#fork", "#reset", ".rebuild"):
            page.locator(button).click(force=True)
        assert len(posts) == sent
        waiting.pop().fulfill(status=409, json={})
    idle(page)
    expect(page.locator(".spread")).to_contain_text("Could not be loaded")
    expect(page.locator(".pane .error")).to_be_hidden()
    assert {state for _, state in shown(page)} == {"pinned", "kept", "partial"}


def test_fade_takes_a_float_and_a_choice_and_its_warning_is_shown(page, server):
    choose(page, "fade", budget=128, first=4, half_life=12.5)
    say(page, "Hello")
    expect(page.locator(".warnings")).to_contain_text("calibrat")
    page.locator("select[name=spread]").select_option("even")
    say(page, "Again")
    expect(page.locator(".warnings")).to_be_hidden()
    policy = server.get(f"/sessions/{page.sessions()[0]}").json()["cache"]["policy"]
    assert (policy["half_life"], policy["spread"]) == (12.5, "even")


def test_rebuild_shades_the_same_chat_by_another_policy(page, server):
    say(page, "A message that is long enough for some of it to be evicted. " * 3)
    choose(page, "block", start=50, size=10, window=20)
    page.locator(".rebuild").click()
    idle(page)
    # A rebuild reads the last token too.
    system = server.get(f"/sessions/{page.sessions()[0]}").json()["cache"]["policy"]["system"]
    state = pinned_and_window([*range(system), *range(50, 60)], 19)
    assert shown(page) == expected(server, page.sessions()[0], state)


def test_text_is_shaded_while_it_streams_and_a_stopped_chat_goes_on(page, server):
    ignore_end_tokens(page)
    set_reply_length(page, 60_000)
    page.locator("#message").fill("Go on for ever.")
    page.locator("#send").click()
    expect(page.locator(".assistant .evicted")).not_to_have_count(0)
    expect(page.locator("#send")).to_have_text("Stop")
    page.keyboard.press("Escape")
    idle(page)
    [session] = page.sessions()
    assert server.get(f"/sessions/{session}").json()["last_turn"]["aborted"]

    set_reply_length(page, 3)
    say(page, "Enough.")
    expect(page.locator(".pane .error")).to_be_hidden()
    assert said(page, "user") == ["Go on for ever.", "Enough."]
    cache = server.get(f"/sessions/{session}").json()["cache"]
    assert page.locator(".legend .evicted b").inner_text() == f"{cache['evicted']:,}"


def test_the_picker_is_made_from_the_servers_policies_and_a_refusal_loses_nothing(page, server):
    policies = server.get("/policies").json()["policies"]
    assert page.locator("option").all_inner_texts() == [policy["name"] for policy in policies]
    for policy in policies:
        choose(page, policy["name"])
        fields = page.locator(".parameters [name]").evaluate_all("all => all.map(input => input.name)")
        assert {"name", *fields} == set(policy["parameters"]["properties"])

    choose(page, "loud", budget="many")
    say(page, "Hello")
    expect(page.locator(".pane .error")).to_contain_text("budget")
    expect(page.locator("#message")).to_have_value("Hello")

    choose(page, "loud", budget=256, power=0.5, label=7)
    page.locator("#send").click()
    idle(page)
    expect(page.locator(".pane .error")).to_be_hidden()
    policy = server.get(f"/sessions/{page.sessions()[0]}").json()["cache"]["policy"]
    assert (policy["name"], policy["power"], policy["label"]) == ("loud", 0.5, "7")


def test_text_from_the_user_the_model_and_a_plugin_stays_text(page):
    def write_markup(route):
        reply = route.fetch().json()
        if reply["start"]:  # with the model's reply, not only the prompt
            reply["pieces"][-1] = MARKUP
        route.fulfill(json=reply)

    page.route("**/tokens?*", write_markup)
    choose(page, "loud", budget=256)
    say(page, message := f"{MARKUP} 안녕 👩‍🚀\n<|im_end|>")
    assert said(page, "user") == [message]
    assert page.locator(".assistant p").text_content().endswith(MARKUP)
    assert MARKUP in page.locator(".about").inner_text()
    assert page.locator(".transcript, .about, #spoken").locator("img, b, script").count() == 0
    assert page.title() == "kvkeep playground"


def test_it_works_by_keyboard_with_a_key_and_a_model_that_has_no_chat_template(browser):
    def tab_to(selector):
        # In Firefox, Tab does not wrap around from the page's end to its start.
        is_earlier = "to => document.activeElement.compareDocumentPosition(to) & Node.DOCUMENT_POSITION_PRECEDING"
        key = "Shift+Tab" if page.locator(selector).evaluate(is_earlier) else "Tab"
        for _ in range(40):
            if page.locator(f"{selector}:focus").count():
                return
            page.keyboard.press(key)
        pytest.fail(f"Tab never reaches {selector}")

    with serve(tiny(), api_key=["secret"]) as server, visit(browser, server) as page:
        for problem, key in (("needs an API key", "wrong"), ("refused this API key", "secret")):
            expect(page.locator("#key-needed")).to_be_visible()
            expect(page.locator("#key-needed")).to_contain_text(problem)
            tab_to("#key")
            page.keyboard.press("ControlOrMeta+a")
            page.keyboard.type(key)
            with page.expect_response("**/policies"):
                page.keyboard.press("Enter")
        expect(page.locator(".pane")).to_have_count(1)
        set_reply_length(page, 4)
        tab_to("#fork")
        page.keyboard.press("Enter")
        expect(page.locator(".pane")).to_have_count(2)
        tab_to(".pane + .pane select")
        page.keyboard.type("fu")
        tab_to("#message")
        page.keyboard.type("Once")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("upon")
        page.keyboard.press("Enter")
        idle(page)
        assert said(page, "user") == ["Once\nupon"] * 2 and said(page, "system") == []
        sessions = server.get("/sessions", headers={"Authorization": "Bearer secret"}).json()["sessions"]
        assert sorted(session["cache"]["policy"]["name"] for session in sessions) == ["full", "sink"]

        before = shown(page), said(page, "assistant")
        page.reload()
        expect(page.locator(".pane")).to_have_count(2)
        idle(page)
        assert said(page, "user") == ["Once\nupon"] * 2 and (shown(page), said(page, "assistant")) == before
        page.locator("#reset").press("Enter")
        wait_until(lambda: server.metric("stored_sessions") == 0)


@pytest.mark.skipif(IS_FIREFOX, reason="Playwright cannot tap in Firefox")
def test_it_fits_a_phone(browser, server):
    with visit(browser, server, viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True) as page:
        expect(page.locator(".pane")).to_have_count(1)
        choose(page, "random", budget=256)
        say(page, "unbreakable" * 20)
        page.locator("#fork").tap()
        expect(page.locator(".pane + .pane .transcript")).to_be_in_viewport(ratio=0.9)
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        assert page.evaluate("[document.documentElement.scrollWidth, innerWidth]") == [360, 360]
        overflow = page.locator(".pane, .transcript").evaluate_all("all => all.map(e => e.scrollWidth - e.clientWidth)")
        assert overflow == [0] * 4
        pane = page.locator(".pane").last
        pane.locator("summary").tap()
        assert_map_is_the_routes(pane, server, page.sessions()[0])
        assert pane.evaluate("pane => pane.scrollWidth - pane.clientWidth") == 0


def test_a_click_pins_an_evicted_message_and_another_lets_it_go(page, server):
    pane = page.locator(".pane")
    for text in ("Keep me", "x" * 200):
        say(page, text)
    message = pane.locator(".message.user").first
    text, button = message.locator("span:not(.template)"), message.get_by_role("button", name="Pin")
    expect(text).to_have_class("evicted")
    button.click()
    expect(button).to_have_attribute("aria-pressed", "true")
    expect(button).to_be_focused()
    idle(page)
    say(page, "y" * 200)
    expect(text).to_have_class("pinned")
    (session,) = page.sessions()
    found = server.get(f"/sessions/{session}").json()
    pins = {*range(found["cache"]["policy"]["first"]), *range(*found["cache"]["pins"][0])}
    assert shown(pane) == expected(server, session, pinned_and_window(pins, 96 - len("_user\nKeep me_\n")))
    pane.locator(".message.user").last.get_by_role("button", name="Pin").click()
    expect(pane.locator(".error")).to_contain_text("has room for 95")
    idle(page)
    button.click()
    expect(text).to_have_class("evicted")

    idle(page)
    pane.locator("input[name=window]").fill("400")
    long_message = pane.locator(".message.user").last
    long_message.get_by_role("button", name="Pin").click()
    idle(page)
    expect(long_message.locator("span:not(.template)")).to_have_class("pinned")
    cache = server.get(f"/sessions/{session}").json()["cache"]
    assert (cache["policy"]["window"], len(cache["pins"])) == (400, 1)


def test_on_a_small_screen_the_reply_and_an_error_are_in_view(page):
    screens = [{"width": 844, "height": 340}, {"width": 360, "height": 560}, {"width": 360, "height": 300}]
    choose(page, "fade", budget=128, first=4)  # it has the most fields, and a warning
    page.locator("summary").click()
    for screen in screens:
        page.set_viewport_size(screen)
        say(page, "This message takes several lines of a small screen. " * 4)
        expect(page.locator(".assistant p").last).to_be_in_viewport(ratio=0.9)

    left, right = fork(page)
    choose(left, "fade", budget="many")
    for screen in screens:
        page.set_viewport_size(screen)
        right.scroll_into_view_if_needed()
        say(page, "Hello")
        expect(left.locator(".error")).to_contain_text("budget")
        expect(left.locator(".error")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)


def test_a_repeated_press_counts_once_and_enter_in_a_policy_field_does_nothing(page, server):
    posts = []
    page.on("request", lambda request: request.method != "GET" and posts.append(request.url.rpartition("/")[2]))
    page.locator("#message").fill("user")  # the template has this word too
    page.locator("#send").dblclick()
    idle(page)
    page.locator("#message").fill("Again")
    page.locator("#send").focus()
    for _ in range(3):  # a key that is held down
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    idle(page)
    assert said(page, "user") == ["user", "Again"] and len(said(page, "assistant")) == 2
    assert page.locator(".user .template").first.text_content() == "<|im_start|>user\n"

    page.locator("input[name=window]").press("Enter")
    _, right = fork(page)
    right.locator(".close").dblclick()  # the other side's Rebuild moves under the pointer
    idle(page)
    assert posts == [*["generate"] * 4, "fork", page.sessions()[1]]


def test_typing_after_any_button_goes_to_the_message_and_releasing_stop_never_sends_it(page):
    say(page, "Hello")
    for button, sides in (("#fork", 2), (".pane + .pane .close", 1), ("#reset", 1)):
        paste(page, "")
        page.locator(button).click()
        expect(page.locator(".pane")).to_have_count(sides)
        idle(page)
        page.keyboard.type("full of words")
        expect(page.locator("#message")).to_have_value("full of words")
        assert page.locator(".picker > label select").evaluate_all("all => all.map(s => s.value)") == ["sink"] * sides

    waiting = []
    for press, release in (
        (lambda: (page.locator("#send").hover(), page.mouse.down()), page.mouse.up),
        (lambda: (page.locator("#send").focus(), page.keyboard.down(" ")), lambda: page.keyboard.up(" ")),
    ):
        page.route("**/generate", lambda route: waiting.append(route), times=1)
        paste(page, "Sent")
        page.locator("#message").press("Enter")
        wait_until(lambda: page.title() and waiting)  # Playwright runs its handlers only during a call
        paste(page, "A draft")
        press()
        waiting.pop().continue_()
        idle(page)
        release()
        assert page.locator("#message").input_value() == "A draft"


def test_on_a_phone_evicted_words_are_in_view_after_two_steps_and_a_press_leads_to_them(browser, server):
    plan = "".join(f"Day {day}\n\n" for day in range(1, 30))  # short lines, so that what is kept fills the screen
    with (
        writing(server.service.model, "Hello, Anna!", plan),
        visit(browser, server, viewport={"width": 390, "height": 720}) as page,
    ):
        expect(page.locator(".pane")).to_have_count(1)
        for step in page.locator("#tour button").all()[:2]:
            step.click()
            idle(page)
        greeting, banner = page.locator(".user .evicted:not(.template)").first, page.locator(".above")
        expect(greeting).not_to_be_in_viewport()
        expect(banner).to_be_in_viewport(ratio=0.99)
        expect(banner).to_contain_text(f"{figure(page, 'evicted')} evicted Hi! My name is Anna")
        banner.click()
        expect(greeting).to_be_in_viewport(ratio=0.99)
        expect(banner).to_be_hidden()


def test_auto_keeps_all_that_fits_the_servers_allowance_and_its_fork_turns_recall_off(page, server):
    expect(page.locator(".welcome")).to_contain_text("auto, keeps up to 2,048 tokens")
    choose(page, "auto", budget="")
    say(page, "This would not fit the page's small budget. " * 5)
    assert figure(page, "entries").endswith(" / 2,048") and {state for _, state in shown(page)} == {"pinned", "kept"}
    left, right = fork(page)
    choose(left, "auto", budget=128)
    say(page, "Go on.")
    policies = [server.get(f"/sessions/{session}").json()["cache"]["policy"] for session in page.sessions()]
    assert [(each["budget"], each["recall"] > 0) for each in policies] == [(128, True), (2048, False)]
    expect(left.locator(".warnings")).to_contain_text("outgrown its allowance of 128")
    expect(left.locator(".partly")).to_have_text(f"+{left.locator('.legend .partial b').inner_text()} partly")
    expect(right.locator(".warnings")).to_be_hidden()
