"""`kvkeep chat`."""

from typing import Annotated

import typer


def chat(
    url: Annotated[str, typer.Option(help="A running `kvkeep serve`.")] = "http://127.0.0.1:8000",
    policy: Annotated[str | None, typer.Option(metavar="SPEC", help="Default: the server's.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message, which is pinned.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply, with its thoughts.")] = 512,
    think: Annotated[bool, typer.Option(help="Let a model think before it answers, if it can.")] = True,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.3,
    api_key: Annotated[
        str | None, typer.Option(envvar="KVKEEP_API_KEY", metavar="KEY", help="If it needs one.")
    ] = None,
) -> None:
    """Chat with a running server, and watch its cache. Type /help for the commands."""
    from kvkeep_server.tools.chat.remote import RemoteSession
    from kvkeep_server.tools.chat.terminal import converse

    settings: dict[str, object] = {"max_tokens": max_tokens, "temperature": temperature}
    if not think:
        settings["chat_template_kwargs"] = {"enable_thinking": False}
    with RemoteSession(url, api_key) as session:
        converse(session, policy, system, settings)
