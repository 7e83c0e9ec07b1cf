"""The folder tree is the architecture: a part may import only the parts listed before it."""

import ast
import graphlib
from collections import defaultdict

import pytest

from paths import ROOT

LIBRARY = """checksum spans errors defaults text backends models policies cache chat recall engine session runtime
evaluation"""
SERVER = """settings hosts limits process grammars store logs errors bodies json_limits metrics threads residents memory
resources sessions turns embeddings gauges service api gate app listener ray options progress tools commands cli
__main__"""
ORDER = [
    *(f"kvkeep.{name}" for name in LIBRARY.split()),
    "kvkeep",
    *(f"kvkeep_server.{name}" for name in SERVER.split()),
    "kvkeep_server",
]
# All that a route may import from the library: what a request is made of, and what comes back.
FOR_ROUTES = """errors policies.registry text.stream chat.history chat.messages chat.json_messages chat.replies.fields
chat.replies.constraints chat.replies.parts session.fields session.requests session.events session.results
session.heads session.search session.saving.file"""
PATHS = {
    ".".join(path.relative_to(ROOT / top).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("model", "server")
    for path in (ROOT / top).rglob("*.py")
}


def imported_by(module):
    """Includes imports inside functions, and those only for type checking."""
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in PATHS)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            if node.module in PATHS:
                yield from (
                    name if (name := f"{node.module}.{each.name}") in PATHS else node.module for each in node.names
                )


def rank(module):
    return ORDER.index(".".join(module.split(".")[:2]))


def test_imports_run_one_way():
    assert len(PATHS) > 100
    assert [(module, other) for module in PATHS for other in imported_by(module) if rank(other) > rank(module)] == []


@pytest.mark.slow
@pytest.mark.parametrize("depth", range(2, max(module.count(".") for module in PATHS) + 2))
def test_no_folders_or_modules_import_each_other(depth):
    graph = defaultdict(set)
    for module in PATHS.keys() - {"kvkeep"}:
        own, *others = (".".join(each.split(".")[:depth]) for each in (module, *imported_by(module)))
        graph[own] |= set(others) - {own}
    graphlib.TopologicalSorter(graph).prepare()


def imported_within(folder):
    found = {each for module in PATHS if f"{module}.".startswith(f"{folder}.") for each in imported_by(module)}
    assert found
    return {each for each in found if not f"{each}.".startswith(f"{folder}.")}


def test_the_engine_knows_no_messages():
    assert [each for each in imported_within("kvkeep.engine") if each.split(".")[1] in ("chat", "recall")] == []


def test_routes_use_only_requests_events_and_results():
    used = {each.removeprefix("kvkeep.") for each in imported_within("kvkeep_server.api") if each.startswith("kvkeep.")}
    assert used <= set(FOR_ROUTES.split())
    assert [each for each in imported_within("kvkeep_server.api") if each.startswith("kvkeep_server.memory")] == []


def test_no_protocol_uses_another():
    protocols = [
        f"kvkeep_server.api.{each.parent.name}" for each in ROOT.glob("server/kvkeep_server/api/*/__init__.py")
    ]
    assert len(protocols) > 1
    assert [each for one in protocols for each in imported_within(one) if each.startswith(tuple(protocols))] == []
