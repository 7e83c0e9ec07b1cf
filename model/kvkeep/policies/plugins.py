"""Finds users' policies in entry points, modules and files."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from kvkeep.errors import InputError
from kvkeep.policies.base import ScoredPolicy

ENTRY_POINT_GROUP = "kvkeep.policies"


def find_plugins(sources: Iterable[str]) -> Iterator[type[ScoredPolicy]]:
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        package = f" of the installed package {entry.dist.name}" if entry.dist else ""
        yield from _policies(entry.value + package, entry.load)
    for source in sources:
        yield from load_plugin(source)


def load_plugin(source: str) -> list[type[ScoredPolicy]]:
    """The policies in a module, or in a file whose name ends in .py."""
    return _policies(source, partial(_import, source))


def _policies(source: str, load: Callable[[], object]) -> list[type[ScoredPolicy]]:
    try:
        loaded = load()
    except (Exception, SystemExit) as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}.")
        remedy = "; give an installed module, or the path of a .py file" if absent else ""
        problem = f"{type(error).__name__}: {error}{remedy}"
        raise InputError(f"cannot load the plug-in {source}: {problem}", "plugin") from error
    values = vars(loaded).values() if isinstance(loaded, ModuleType) else [loaded]
    found = list(dict.fromkeys(filter(_is_policy, values)))
    # A class without a name is only a base for the others. If there are no others, its author forgot the name.
    named = [policy for policy in found if not policy.model_fields["name"].is_required()]
    if not found:
        raise InputError(f"the plug-in {source} has no subclass of kvkeep.ScoredPolicy with a score method", "plugin")
    return named or found


def _is_policy(value: object) -> TypeGuard[type[ScoredPolicy]]:
    """A plug-in may import a built-in policy, to extend it."""
    return (
        inspect.isclass(value)
        and issubclass(value, ScoredPolicy)
        and not inspect.isabstract(value)
        and not value.__module__.startswith("kvkeep.")
    )


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    name = f"kvkeep-plugin:{path}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
