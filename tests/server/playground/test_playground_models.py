"""The playground with models that think, and with models that have fixed state."""

import pytest
from playwright.sync_api import expect

from browsing import choose, figure, idle, launch, new_chat, paste, said, say, set_reply_length, shown
from chat_formats import FAMILIES, model_of
from scripted import writing
from serving import serve
from tiny import tiny_chat

pytestmark = pytest.mark.slow

NEXT_MESSAGE = "<|end|><|start|>assistant<|channel|>"
# Its words are also those of its headers.
IN_FOUR_MESSAGES = (
    f"<|channel|>analysis<|message|>An analysis.{NEXT_MESSAGE}commentary<|message|>Wait.{NEXT_MESSAGE}"
    f"analysis<|message|>More.{NEXT_MESSAGE}final<|message|>final"
)


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


def rows(page):
    """[(speaker, visible text)] after the system message and the first question."""
    read = "all => all.map(row => [row.querySelector('h3').textContent, row.querySelector('p').innerText])"
    return [tuple(row) for row in page.locator(".message").evaluate_all(read)[2:]]


def set_thinking_tokens(page, tokens):
    page.locator("#open-settings").click()
    page.locator("#thinking-tokens").fill(str(tokens))
    page.keyboard.press("Escape")


@pytest.mark.parametrize("name", ["gpt-oss", "Qwen3.5", "Gemma 4"])
def test_a_thought_has_its_own_row_and_no_mark_shows_while_it_streams_or_after(browser, name):
    model, _ = model_of(name)
    reply = FAMILIES[name].answer.format("Yes.")
    with serve(model) as server, writing(model, reply, IN_FOUR_MESSAGES), new_chat(browser, server) as page:
        expect(page.locator("#model")).not_to_be_empty()
        choose(page, "full")
        # The page keeps what was streamed until it has fetched the session.
        page.evaluate("""() => {
            const send = fetch;
            const held = new Promise((resolve) => (window.release = resolve));
            let count = 0;
            fetch = async (path, options) => (path.includes("/tokens") && count++ && (await held), send(path, options));
        }""")
        paste(page, "Well?")
        page.locator("#message").press("Enter")
        expect(page.locator(".assistant p")).to_have_text("Yes.")
        assert rows(page) == [("Thought", "Hm."), ("Model", "Yes.")]
        page.evaluate("release()")
        idle(page)
        assert rows(page) == [("Thought", "Hm."), ("Model", "Yes.")]
        expect(page.locator("#spoken")).to_have_text("Yes.")

        if name == "gpt-oss":
            say(page, "And?")
            speakers, texts = zip(*rows(page)[3:], strict=True)
            assert (speakers, texts) == (("Thought", "Model") * 2, ("An analysis.", "Wait.", "More.", "final"))
        pieces = server.get(f"/sessions/{page.sessions()[0]}/tokens").json()["pieces"]
        assert "".join(character for character, _ in shown(page)) == "".join(pieces)


def test_a_reply_that_ends_within_its_thought_says_so_and_thinking_can_be_turned_off(browser):
    model, _ = model_of("Qwen3.5")
    reply = "This takes some thought.\n</think>\n\nYes."
    with serve(model) as server, writing(model, reply, reply, "No."), new_chat(browser, server) as page:
        set_reply_length(page, 4)
        set_thinking_tokens(page, 6)
        say(page, "Well?")
        assert rows(page) == [("Thought", "This takes")]
        expect(page.locator(".pane .notice")).to_contain_text("ran out of tokens while it was thinking")
        set_thinking_tokens(page, 100)
        page.get_by_role("button", name="Ask again").click()
        idle(page)
        assert rows(page) == [("Thought", "This takes some thought."), ("Model", "Yes.")]
        set_thinking_tokens(page, 0)
        say(page, "Sure?")
        assert said(page, "assistant") == ["Yes.", "No."] and len(said(page, "thought")) == 1
        expect(page.locator(".pane :is(.notice, .error):visible")).to_have_count(0)


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_fixed_state_is_named_beside_the_shades(browser, family):
    model = tiny_chat(family)
    with serve(model) as server, new_chat(browser, server) as page:
        say(page, "Hello")
        size = server.get(f"/sessions/{page.sessions()[0]}").json()["cache"]["bytes"]
        assert figure(page, "bytes") == f"{int(size / 1024 + 0.5)} KiB"
        note = page.locator(".fixed").inner_text()
    assert f"show {model.shape.layers} of {model.shape.depth} layers" in note
    assert f"{int(model.backend.state_bytes / 1024 + 0.5)} KiB of fixed state" in note
    assert ("leaves a trace" in note) == (family == "qwen3_5")
