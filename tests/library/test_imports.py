"""The folder tree is the architecture: a part may import only the parts listed before it."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ORDER = [
    "kvkeep.sealing",
    "kvkeep.spans",
    *(f"kvkeep.{name}" for name in ("errors", "defaults", "text", "backends", "models", "policies", "cache", "engine")),
    *(f"kvkeep.{name}" for name in ("conversation", "runtime", "training", "quality", "calibration")),
    "kvkeep",
    *(
        f"kvkeep_server.{name}"
        for name in ("settings", "hosts", "limits", "process", "store", "errors", "bodies", "metrics")
    ),
    *(f"kvkeep_server.{name}" for name in ("sessions", "service")),
    *(f"kvkeep_server.{name}" for name in ("api", "gate", "app", "listener", "ray")),
    *(f"kvkeep_server.{name}" for name in ("options", "progress", "tools", "commands", "cli", "__main__")),
    "kvkeep_server",
]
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


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({module: set(imported_by(module)) for module in PATHS}).prepare()


@pytest.mark.parametrize(("one", "other"), [("native", "openai"), ("openai", "native")])
def test_the_route_families_are_siblings(one, other):
    found = {each for module in PATHS if module.startswith(f"kvkeep_server.api.{one}") for each in imported_by(module)}
    assert found and not [each for each in found if each.startswith(f"kvkeep_server.api.{other}")]
