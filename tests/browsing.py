"""Drives the playground in a headless browser, and reads what it shows.

The browser is Chromium. With TEST_BROWSER=firefox-esr, or another Firefox on PATH, it is that program.
CONTRIBUTING.md names the release of Playwright that this needs.
"""

import contextlib
import json
import os
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from programs import need
from tiny import CHATML, make_checkpoint

BROWSER = os.environ.get("TEST_BROWSER", "chromium")
IS_FIREFOX = "firefox" in BROWSER
expect.set_options(timeout=20_000)


@contextlib.contextmanager
def launch():
    with sync_playwright() as playwright:
        if IS_FIREFOX:  # this channel drives a stock Firefox, over WebDriver BiDi
            yield playwright.firefox.launch(
                executable_path=need(BROWSER), channel="moz-firefox", firefox_user_prefs={"network.dns.disabled": True}
            )
        else:
            yield playwright.chromium.launch(executable_path=need(BROWSER))


def make_chat_model(folder):
    model = make_checkpoint(folder, max_position_embeddings=2048)
    Path(model, "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML, "eos_token": "<|im_end|>"}))
    return model


@contextlib.contextmanager
def visit(browser, server, **options):
    """Every visit must stay on its server, within the page's security policy, and free of script errors."""
    with browser.new_context(**options) as context:
        page, faults, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: requests.append(request))
        page.sessions = lambda: list(dict.fromkeys(filter(None, (r.headers.get("x-session-id") for r in requests))))
        page.goto(server.url)
        yield page
        assert faults == []
        assert [request.url for request in requests if not request.url.startswith(f"{server.url}/")] == []


@contextlib.contextmanager
def new_chat(browser, server, **options):
    """A visit whose page is ready, and asks for short replies."""
    with visit(browser, server, **options) as page:
        expect(page.locator(".pane")).to_have_count(1)
        set_reply_length(page, 12)
        yield page


def set_reply_length(page, tokens):
    page.locator("#max-tokens").evaluate("(input, tokens) => input.value = tokens", tokens)


def idle(page):
    expect(page.locator("#panes")).to_have_attribute("aria-busy", "false")


def ignore_end_tokens(page):
    """Replies go on to their full length, until the page is loaded again."""
    page.evaluate("""() => {
        const send = fetch;
        const endless = (options) => ({ ...options, body: options.body.replace("{", '{"ignore_eos": true,') });
        fetch = (path, options) => send(path, path === "generate" ? endless(options) : options);
    }""")


def paste(page, text):
    """In Firefox `fill` types key by key, which is slow and sends the message at a line break."""
    put = "(box, text) => { box.value = text; box.dispatchEvent(new InputEvent('input', { bubbles: true })); }"
    page.locator("#message").evaluate(put, text)


def say(page, text):
    paste(page, text)
    page.locator("#message").press("Enter")
    idle(page)


def fork(page):
    """Returns the two panes."""
    page.locator("#fork").click()
    expect(page.locator(".pane")).to_have_count(2)
    idle(page)
    return page.locator(".pane").all()


def choose(pane, name, **parameters):
    pane.locator("select").first.select_option(name)
    for parameter, value in parameters.items():
        pane.locator(f"input[name={parameter}]").fill(str(value))


def shown(pane):
    """[(character, state)] of the whole transcript, the template's tokens included."""
    spans = pane.locator(".message span").evaluate_all("all => all.map(span => [span.textContent, span.classList[0]])")
    return [(character, state) for text, state in spans for character in text]


def expected(server, session, state):
    pieces = server.get(f"/sessions/{session}/tokens").json()["pieces"]
    return [(character, state(position, len(pieces))) for position, piece in enumerate(pieces) for character in piece]


def pinned_and_window(pins, window):
    """From the policies' definition. The last token has been sampled but not read, so it is beside the window."""
    return lambda at, length: "pinned" if at in pins else "kept" if at >= length - 1 - window else "evicted"


def said(pane, role):
    return pane.locator(f".message.{role} p").evaluate_all(
        "all => all.map(p => [...p.querySelectorAll('span:not(.template)')].map(span => span.textContent).join(''))"
    )


def figure(pane, name):
    return pane.locator(f"[data-figure={name}]").inner_text()
