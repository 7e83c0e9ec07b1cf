"""How to run each client for one turn: against loopback, with a home of its own, and with no other traffic."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CONTEXT = 131_072
SDK_PROVIDERS = ("responses", "chat", "anthropic")


@dataclass(frozen=True)
class Agent:
    """An agent's set-up, and the call with which it reads a file."""

    program: str
    arguments: Callable[[int, str], list[str]]  # for a turn's number, from 1, and its question
    read: Callable[[Path], tuple[str, dict[str, Any]]] | None  # the tool and its arguments. None: it has no tools.
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # in its home
    turns: int = 10


def claude_code(url: str) -> Agent:
    return Agent(
        "claude",
        lambda turn, question: ["--print", question, *["--continue"] * (turn > 1)],
        lambda path: ("Read", {"file_path": str(path)}),
        {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "unused",
            "ANTHROPIC_MODEL": "kvkeep",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
        },
    )


def codex(url: str) -> Agent:
    online = "plugins remote_plugin apps daemon_auto_start daemon_updates api_key_model_discovery model_catalog_lookup"
    config = [
        'model = "kvkeep"',
        'model_provider = "kvkeep"',
        'model_providers.kvkeep.name = "kvkeep"',
        f'model_providers.kvkeep.base_url = "{url}/v1"',
        "check_for_update_on_startup = false",
        "analytics.enabled = false",
        "feedback.enabled = false",
        'otel.metrics_exporter = "none"',
        *(f"features.{feature} = false" for feature in online.split()),
    ]
    return Agent(
        "codex",
        lambda turn, question: ["exec", *["resume", "--last"] * (turn > 1), question],
        lambda path: ("exec_command", {"cmd": f"cat {path.name}"}),
        files={".codex/config.toml": "\n".join(config)},
    )


def opencode(url: str) -> Agent:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"kvkeep": {}}}
    config = {"provider": {"kvkeep": provider}, "model": "kvkeep/kvkeep", "enabled_providers": ["kvkeep"]}
    online = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")

    def arguments(turn: int, question: str) -> list[str]:
        mode = "plan" if turn in (4, 5) else "build"  # it adds reminders to a plan's turns, and to the turn after them
        return ["run", "--agent", mode, *["--continue"] * (turn > 1), question]

    return Agent(
        "opencode",
        arguments,
        lambda path: ("read", {"filePath": str(path)}),
        # At its start it would install a package for plug-ins.
        {f"OPENCODE_DISABLE_{each}": "1" for each in online} | {"npm_config_offline": "true"},
        {".config/opencode/opencode.json": json.dumps(config | {"share": "disabled"})},
    )


def aider(url: str) -> Agent:
    flags = "--model openai/kvkeep --no-analytics --no-check-update --no-show-release-notes --no-show-model-warnings"
    flags += " --no-detect-urls --no-pretty --no-gitignore --yes-always --restore-chat-history"
    model = {"litellm_provider": "openai", "mode": "chat", "max_input_tokens": CONTEXT}
    return Agent(
        "aider",
        lambda turn, question: [*flags.split(), "--message", question, "main.py"],
        None,
        {"OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": "unused", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        # Without this entry it would download a list of models.
        {".aider.model.metadata.json": json.dumps({"openai/kvkeep": model})},
    )


def ai_sdk(url: str) -> Agent:
    """Each turn is a new chat, through another provider."""
    addresses = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": f"{url}/v1"}
    return Agent(
        "node",
        lambda turn, question: ["../home/tool_loop.mjs", SDK_PROVIDERS[turn - 1], question],
        lambda path: ("read", {"name": path.name}),
        addresses | {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"},
        {"tool_loop.mjs": Path(__file__).with_name("tool_loop.mjs").read_text()},
        len(SDK_PROVIDERS),
    )


AGENTS = {each.__name__: each for each in (claude_code, codex, opencode, aider, ai_sdk)}
