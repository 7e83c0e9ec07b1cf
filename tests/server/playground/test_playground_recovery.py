"""The playground keeps its chat and the user's text over a reload, a Stop, a network cut and a restart."""

import pytest
from playwright.sync_api import expect

from browsing import (
    choose,
    fork,
    idle,
    ignore_end_tokens,
    launch,
    make_chat_model,
    new_chat,
    paste,
    said,
    say,
    set_reply_length,
    shown,
    visit,
)
from kvkeep.models.load import load_model
from serving import free_port, serve, serve_process, wait_until
from tiny import tiny

pytestmark = pytest.mark.slow

PLUGIN = """
import time
from typing import Literal
from kvkeep import ScoredPolicy

class Slow(ScoredPolicy):
    name: Literal["slow"] = "slow"

    def score(self, entries):
        time.sleep(0.03)
        return entries.positions.float()
"""
HEADER = ["<|im_start|>", *"assistant\n"]
PASTED = " ".join(f"word{index}" for index in range(2000))


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and a plug-in under which a long message takes many seconds to read."""
    folder = tmp_path_factory.mktemp("chat")
    make_chat_model(folder)
    (folder / "slow_playground.py").write_text(PLUGIN)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    model = load_model(str(folder), device="cpu", threads=1)
    with serve(model, plugin=[str(folder / "slow_playground.py")]) as client:
        yield client


@pytest.fixture
def page(browser, server):
    with new_chat(browser, server) as page:
        yield page


def questions(server, session):
    messages = server.get(f"/sessions/{session}/messages").json()["messages"]
    return [message["content"] for message in messages if message["role"] == "user"]


def assert_both_have(page, server, *texts):
    """Both the page and the server have just these messages of the user's, and the page has a reply to each."""
    expect(page.locator(".pane .error")).to_be_hidden()
    assert said(page, "user") == questions(server, page.sessions()[0]) == list(texts)
    assert page.locator(".message.assistant").count() == len(texts)


def start_reading_slowly(page):
    choose(page, "slow", budget=256)
    paste(page, PASTED)
    page.locator("#send").click()
    expect(page.locator(".progress")).to_be_visible()
    expect(page.locator(".progress")).to_contain_text("Reading your message")


def send_again(page):
    page.locator("#message").press("Enter")
    idle(page)
    expect(page.locator("#message")).to_have_value("")


def reload(page, panes=1):
    page.reload()
    expect(page.locator(".pane")).to_have_count(panes)
    idle(page)


def cut_network(page, at_request, is_delivered, path="generate"):
    """Fail the page's requests from this one to `path` on, counting from 1.

    If that one `is_delivered`, the server runs it and only its response is lost. It is done in the page, because in
    Firefox Playwright cannot forward a request's body.
    """
    script = """([left, isDelivered, end]) => {
        window.uncutFetch = fetch;
        fetch = async (path, options) => {
            if (path.endsWith(end) && --left === 0 && isDelivered) await (await uncutFetch(path, options)).text();
            if (left <= 0) throw new TypeError("Failed to fetch");
            return uncutFetch(path, options);
        };
    }"""
    page.evaluate(script, [at_request, is_delivered, path])


def mend_network(page):
    page.evaluate("() => { fetch = uncutFetch; }")


def test_a_reload_and_the_metrics_link_keep_both_sides_the_settings_and_unsent_text(page, server):
    def everything():
        fields = page.locator("input, select, textarea").evaluate_all("all => all.map(field => field.value)")
        return shown(page), fields, page.locator(".figures, .legend, .spread").all_inner_texts()

    say(page, "My name is Anna.")
    say(page, "Now some filler, which pushes all of that out of the window. " * 3)
    left, right = fork(page)
    say(page, "What's my name?")
    assert right.locator(".message.recall").count()
    choose(left, "h2o", budget=277)
    paste(page, "Not sent\nyet")
    page.locator("#open-settings").click()
    page.locator("#system").fill("Be kind.")
    before = everything()

    page.get_by_role("link", name="Metrics").click()
    page.wait_for_url("**/metrics")
    page.goto(server.url)
    expect(page.locator(".pane")).to_have_count(2)
    idle(page)
    assert everything() == before
    reload(page, panes=2)
    assert everything() == before
    send_again(page)
    assert [questions(server, session)[3:] for session in page.sessions()] == [["Not sent\nyet"]] * 2


def test_a_reload_gives_back_a_message_that_is_being_read_and_keeps_one_whose_reply_has_begun(page, server):
    say(page, "Hello")
    start_reading_slowly(page)
    paste(page, "Typed meanwhile")
    reload(page)
    expect(page.locator("#message")).to_have_value(f"{PASTED}\nTyped meanwhile")
    assert_both_have(page, server, "Hello")

    choose(page, "sink")
    set_reply_length(page, 60_000)
    ignore_end_tokens(page)
    paste(page, "Go on for ever.")
    page.locator("#send").click()
    expect(page.locator(".assistant")).to_have_count(2)
    reload(page)
    expect(page.locator("#message")).to_have_value("")
    assert_both_have(page, server, "Hello", "Go on for ever.")


def test_stop_while_a_message_is_read_gives_it_back_and_leaves_the_session_as_it_was(page, server):
    start_reading_slowly(page)
    page.locator("#send").click()
    idle(page)
    expect(page.locator("#message")).to_have_value(PASTED)
    expect(page.locator(".message")).to_have_count(0)

    choose(page, "sink")
    say(page, "Hello")
    page.locator(".user .pin").click()
    idle(page)
    [session] = page.sessions()
    before = shown(page), server.get(f"/sessions/{session}").json()["cache"]
    start_reading_slowly(page)
    page.locator("#send").dblclick()  # the second click must not send it again
    idle(page)
    expect(page.locator("#message")).to_have_value(PASTED)
    expect(page.locator(".progress")).to_be_hidden()
    assert (shown(page), server.get(f"/sessions/{session}").json()["cache"]) == before
    assert_both_have(page, server, "Hello")


def test_a_message_that_one_side_refuses_or_that_gets_no_reply_stays_on_neither(page, server):
    say(page, "Hello")
    left, right = fork(page)
    for window, temperature, problem in (("many", 0, "window"), (96, 5000, "temperature")):
        right.locator("input[name=window]").fill(str(window))
        page.locator("#temperature").evaluate("(input, value) => input.value = value", temperature)
        say(page, "Again")
        expect(right.locator(".error")).to_contain_text(problem)
        expect(page.locator("#message")).to_have_value("Again")
        assert said(left, "user") == said(right, "user") == ["Hello"]
        assert [questions(server, session) for session in page.sessions()] == [["Hello"]] * 2
    page.locator("#temperature").evaluate("input => input.value = 0")
    send_again(page)
    assert [questions(server, session) for session in page.sessions()] == [["Hello", "Again"]] * 2


def test_after_a_network_cut_before_the_first_token_the_chat_goes_on_with_the_message_once(page, server):
    texts = []
    # The first request reads the message, and the second replies.
    for at_request, is_delivered in ((1, True), (1, False), (2, False), (2, True)):
        cut_network(page, at_request, is_delivered)
        say(page, text := f"Message {len(texts)}")
        expect(page.locator(".pane .error")).to_contain_text("connection")
        expect(page.locator("#message")).to_have_value(text)
        assert said(page, "user") == texts
        mend_network(page)
        send_again(page)
        texts.append(text)
        assert_both_have(page, server, *texts)


def test_after_a_network_cut_in_mid_reply_the_message_stays_and_the_page_catches_up_by_itself(page, server):
    page.evaluate("""() => {
        const send = fetch;
        window.connection = new AbortController();
        fetch = (path, options) => send(path, { ...options, signal: connection.signal });
    }""")
    ignore_end_tokens(page)
    set_reply_length(page, 60_000)
    paste(page, "Go on for ever.")
    page.locator("#send").click()
    expect(page.locator(".assistant")).to_have_count(1)
    page.evaluate("connection.abort()")
    expect(page.locator(".pane .error")).to_contain_text("Trying again")
    expect(page.locator("#message")).to_have_value("")
    page.evaluate("connection = new AbortController()")
    assert_both_have(page, server, "Go on for ever.")
    evicted = server.get(f"/sessions/{page.sessions()[0]}").json()["cache"]["evicted"]
    expect(page.locator(".legend .evicted b")).to_have_text(f"{evicted:,}")

    expect(page.locator(".pane .notice")).to_contain_text("The reply broke off. The connection to the server failed.")
    ask_again(page, server)


def ask_again(page, server):
    """The new reply takes the place of all that the session has of the old one."""
    asked, [session] = said(page, "user"), page.sessions()
    set_reply_length(page, 5)
    page.get_by_role("button", name="Ask again").click()
    idle(page)
    expect(page.locator(".pane .notice")).to_be_hidden()
    assert_both_have(page, server, *asked)
    messages = server.get(f"/sessions/{session}/messages").json()["messages"]
    pieces = server.get(f"/sessions/{session}/tokens", params={"start": messages[-1]["start"]}).json()["pieces"]
    assert pieces[:-5] == HEADER
    assert page.locator(".assistant p").last.text_content() == "".join(pieces)


def test_a_request_that_broke_off_leaves_a_notice_and_a_lost_fork_leaves_no_copy(page, server):
    say(page, "Hello")
    cut_network(page, at_request=1, is_delivered=True, path="/fork")
    page.locator("#fork").click()
    expect(page.locator(".pane .error")).to_contain_text("Trying again")
    stored = server.metric("stored_sessions")
    mend_network(page)
    expect(page.locator(".pane .notice")).to_contain_text("The last request broke off")
    wait_until(lambda: server.metric("stored_sessions") == stored - 1)
    say(page, "Again")
    expect(page.locator(".pane .notice")).to_be_hidden()


def test_chats_that_are_closed_while_the_server_is_away_are_deleted_later(page, server):
    say(page, "Hello")
    _, right = fork(page)
    say(page, "Again")
    sessions = page.sessions()
    page.route("**/sessions/*", lambda route: route.abort())
    right.locator(".close").click()
    expect(page.locator("#undeleted")).to_contain_text("A chat that you closed is not deleted yet. The connection")
    page.locator("#reset").click()
    reload(page)
    expect(page.locator("#undeleted")).to_contain_text("2 chats")
    assert [server.get(f"/sessions/{session}").status_code for session in sessions] == [200, 200]
    page.unroute("**/sessions/*")
    expect(page.locator("#undeleted")).to_be_hidden()
    assert [server.get(f"/sessions/{session}").status_code for session in sessions] == [404, 404]


def test_escape_takes_a_key_and_a_closed_chat_waits_for_the_key_that_it_was_made_under(browser):
    def enter_key(key):
        page.locator("#key").fill(key)
        page.keyboard.press("Escape")

    with serve(tiny(), api_key=["mine", "theirs"]) as server, visit(browser, server) as page:
        enter_key("mine")
        expect(page.locator(".pane")).to_have_count(1)
        expect(page.locator("#error")).to_be_hidden()
        set_reply_length(page, 2)
        say(page, "Hello")

        page.locator("#open-settings").click()
        enter_key("wrong")
        expect(page.locator("#key-needed")).to_contain_text("refused this API key")
        page.keyboard.press("Escape")  # with the same key, so the dialog stays closed
        page.locator("#reset").click()
        expect(page.locator("#undeleted")).to_contain_text("refused this API key")
        enter_key("theirs")
        expect(page.locator("#undeleted")).to_contain_text("another API key")
        assert server.metric("stored_sessions") == 1

        page.locator("#open-settings").click()
        enter_key("mine")
        expect(page.locator("#undeleted")).to_be_hidden()
        expect(page.locator(".error:visible")).to_have_count(0)
        assert server.metric("stored_sessions") == 0


def test_a_model_without_a_chat_template_gets_a_cut_message_once_too(browser):
    with serve(tiny()) as server, new_chat(browser, server) as page:
        say(page, "Once")
        cut_network(page, at_request=2, is_delivered=True)
        say(page, " upon")
        reload(page)  # which mends the network
        send_again(page)
        assert said(page, "user") == ["Once", " upon"]
        stream = "".join(server.get(f"/sessions/{page.sessions()[0]}/tokens").json()["pieces"])
        assert stream.count(" upon") == 1 and page.locator(".message p").all_text_contents()[2] == " upon"


def test_a_connection_that_only_goes_silent_is_given_up(page, server):
    page.clock.install()
    unanswered = []
    page.route("**/generate", lambda route: unanswered.append(route), times=1)
    paste(page, "Hello")
    page.locator("#send").click()
    wait_until(lambda: page.title() and unanswered)  # Playwright runs its handlers only during a call
    page.clock.fast_forward(21_000)
    idle(page)
    expect(page.locator(".pane .error")).to_contain_text("connection")
    unanswered.pop().abort()
    send_again(page)
    assert_both_have(page, server, "Hello")


@pytest.mark.long
def test_after_sigterm_while_a_message_is_read_and_sigkill_in_mid_reply_the_chat_goes_on(browser, folder, tmp_path):
    flags = "--store", tmp_path / "sessions.db", "--plugin", folder / "slow_playground.py", "--drain-seconds", 0
    port = free_port()
    with serve_process(folder, *flags, port=port) as first, new_chat(browser, first) as page:
        say(page, "Hello")
        before = shown(page)
        start_reading_slowly(page)
        first.process.terminate()
        first.process.wait()
        expect(page.locator(".pane .error")).to_contain_text("Trying again")
        expect(page.locator("#message")).to_have_value(PASTED)
        with serve_process(folder, *flags, port=port) as second:
            assert_both_have(page, second, "Hello")
            assert shown(page) == before
            choose(page, "sink")
            send_again(page)
            assert_both_have(page, second, "Hello", PASTED)
            ignore_end_tokens(page)
            set_reply_length(page, 60_000)
            paste(page, "Go on for ever.")
            page.locator("#send").click()
            expect(page.locator(".assistant")).to_have_count(3)
        expect(page.locator(".pane .error")).to_contain_text("Trying again")
        streamed = said(page, "assistant")[-1]
        with serve_process(folder, *flags, port=port) as third:
            expect(page.locator(".pane .error")).to_be_hidden()
            expect(page.locator(".pane .notice")).to_contain_text("the server did not keep it")
            reload(page)
            expect(page.locator(".pane .notice")).to_contain_text("the server did not keep it")
            assert said(page, "lost") == [streamed] and len(said(page, "assistant")) == 2
            ignore_end_tokens(page)
            ask_again(page, third)
            assert said(page, "lost") == []


def test_what_another_tab_has_added_is_kept_and_a_deleted_chat_loses_no_text(page, server):
    say(page, "Hello")
    [session] = page.sessions()
    cut_network(page, at_request=1, is_delivered=False)
    say(page, "Mine")
    # A duplicate of this tab would make these two requests.
    server.ok("/generate", session_id=session, messages=[{"role": "user", "content": "Theirs"}], max_tokens=0)
    server.ok("/generate", session_id=session, max_tokens=4)
    mend_network(page)
    send_again(page)
    assert_both_have(page, server, "Hello", "Theirs", "Mine")

    server.delete(f"/sessions/{session}")
    say(page, "Anyone there?")
    expect(page.locator(".pane .error")).to_contain_text("no longer has this chat")
    page.locator("#reset").click()
    send_again(page)
    assert questions(server, page.sessions()[1]) == ["Anyone there?"]


def test_a_closed_tabs_chat_is_deleted_a_day_later_and_an_open_tabs_stays(browser, server):
    def open_tab(hours_later=0):
        tab = context.new_page()
        tab.add_init_script(f"{{ const now = Date.now; Date.now = () => now() + {hours_later} * 3600000; }}")
        tab.goto(server.url)
        expect(tab.locator(".pane")).to_have_count(1)
        return tab

    def start_chat():
        tab = open_tab()
        set_reply_length(tab, 2)
        say(tab, "Hello")
        return tab, tab.evaluate("JSON.parse(sessionStorage['kvkeep-playground-1']).panes[0].chat.id")

    def sweep(tab):
        tab.evaluate("url => import(url).then((tabs) => tabs.deleteUnclaimed())", f"{server.url}/playground/tabs.js")
        return [server.get(f"/sessions/{each}").status_code for each in (closed_id, open_id)]

    with browser.new_context() as context:
        (closed, closed_id), (reloaded, open_id) = start_chat(), start_chat()
        closed.goto("about:blank")  # closing a tab would not wait for its last events
        reloaded.reload()
        expect(reloaded.locator(".pane")).to_have_count(1)
        assert sweep(open_tab(hours_later=23)) == [200, 200]
        later = open_tab(hours_later=25)
        wait_until(lambda: server.get(f"/sessions/{closed_id}").status_code == 404)
        assert sweep(later) == [404, 200] and later.evaluate("localStorage.length") == 1
