"""The terminal chat's input loop and slash commands."""

import contextlib
import io
import re
import sys
from typing import Any

import typer

from kvkeep_server.tools.chat.remote import RefusedError, RemoteSession

HELP = """\
/policy        show the policy
/policy SPEC   switch to it, as in /policy sink:window=256,recall=96
/new           forget this chat
/quit          leave, as Ctrl-D does; Ctrl-C stops a reply"""
# Control characters are stripped from output, so that a model cannot send escape sequences to the terminal.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ReplyPrinter:
    """Prints a streamed reply. A thought is dimmed, and stands between two notes in place of the model's own marks."""

    def __init__(self) -> None:
        self._is_thinking = False
        self._line_end = ""  # what a note needs before it, to begin a line

    def add(self, event: dict[str, Any]) -> None:
        for text, is_thought in ((event.get("reasoning_content"), True), (event.get("content", event["text"]), False)):
            if not text:
                continue
            if is_thought != self._is_thinking:
                _note(self._line_end + ("[thinking]" if is_thought else "[answer]"))
            self._is_thinking, self._line_end = is_thought, "\n"
            typer.secho(CONTROLS.sub("", text), dim=is_thought or None, nl=False)


class TerminalChat:
    def __init__(
        self, session: RemoteSession, policy: str | None, system: str | None, settings: dict[str, Any]
    ) -> None:
        self._session, self._policy, self._settings = session, policy, settings
        self._opening = [] if system is None else [{"role": "system", "content": system}]

    def say(self, text: str) -> None:
        opening, event = not self._session.cache(), {}
        messages = [*(self._opening if opening else []), {"role": "user", "content": text}]
        printer = ReplyPrinter()
        try:
            with contextlib.closing(
                self._session.turn(messages=messages, policy=self._policy, **self._settings)
            ) as turn:
                for event in turn:
                    printer.add(event)
        except KeyboardInterrupt:
            if opening and not event:  # the session may hold only a part of the system message
                self._session.forget()
            _note("\n[stopped]")
        else:
            _note(f"\n[{_figures(event)}]")
            for warning in event["cache"].get("warnings", ()):
                _note(f"[{warning}]")

    def command(self, name: str, argument: str) -> None:
        if name == "/policy":
            self._switch(argument or self._policy)
        elif name == "/new":
            self._session.forget()
            _note("[a new chat]")
        else:
            _note(HELP if name == "/help" else f"unknown command {name}\n{HELP}")

    def _switch(self, policy: str | None) -> None:
        if self._session.cache():
            cache = list(self._session.turn(prompt="", max_tokens=0, policy=policy))[-1]["cache"]
            _note(f"[{_spec(cache['policy'])}, {cache['entries']} entries]")
        else:
            # What `first: auto` means is not known before the first message.
            name = self._session.resolve(policy)["name"]
            _note(f"[{policy or name}]")
        self._policy = policy


def converse(session: RemoteSession, policy: str | None, system: str | None, settings: dict[str, Any]) -> None:
    model, chat = session.model(), TerminalChat(session, policy, system, settings)
    session.resolve(policy)
    _note(f"{model} at {session.url}. /help lists the commands.")
    with contextlib.suppress(ImportError):  # line editing, which Windows lacks
        import readline  # noqa: F401
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) != "/quit":
            name, _, argument = line.partition(" ")
            try:
                if re.fullmatch("/[a-z]+", name):
                    chat.command(name, argument.strip())
                elif line:
                    chat.say(line)
            except RefusedError as error:
                typer.secho(CONTROLS.sub("", str(error)), fg="red", err=True)


def _note(text: str) -> None:
    typer.secho(CONTROLS.sub("", text), dim=True)


def _spec(policy: dict[str, Any]) -> str:
    parameters = ",".join(f"{key}={value}" for key, value in policy.items() if key != "name")
    return f"{policy['name']}:{parameters}".rstrip(":")


def _figures(event: dict[str, Any]) -> str:
    cache, timing = event["cache"], event["timing"]
    figures = [_spec(cache["policy"]), f"{cache['entries']} entries", f"{cache['evicted']} evicted"]
    if recalled := sum(stop - start for start, stop in cache["recalled"]):
        figures.append(f"{recalled} recalled")
    if in_reply := len(cache.get("recalled_in_reply", ())):
        figures.append(f"{in_reply} {'recall' if in_reply == 1 else 'recalls'} in mid-reply")
    if details := event["usage"].get("completion_tokens_details"):
        figures.append(f"{details['reasoning_tokens']} tokens of thought")
    figures.append(f"first token {1000 * timing['first_token_seconds']:.0f} ms")
    if timing["per_token_seconds"]:
        figures.append(f"{1 / timing['per_token_seconds']:.0f} tokens/s")
    return ", ".join(figures + ["cut at --max-tokens"] * (event["finish_reason"] == "length"))
