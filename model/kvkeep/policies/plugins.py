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

from kvkeep.errors import InputError
from kvkeep.policies.base import ScoredPolicy

ENTRY_POINT_GROUP = "kvkeep.policies"


def find_plugins(sources: Iterable[str]) -> Iterator[type[ScoredPolicy]]:
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        yield from _policies(entry.value, entry.load)
    for source in sources:
        yield from _policies(source, partial(_import, source))


def _policies(source: str, load: Callable[[], object]) -> list[type[ScoredPolicy]]:
    try:
        loaded = load()
    except Exception as error:
        raise InputError(f"cannot load the plug-in {source}: {type(error).__name__}: {error}", "plugin") from error
    found = [
        value
        for value in (vars(loaded).values() if isinstance(loaded, ModuleType) else [loaded])
        if inspect.isclass(value) and issubclass(value, ScoredPolicy) and not inspect.isabstract(value)
    ]
    if not found:
        raise InputError(f"the plug-in {source} has no subclass of kvkeep.ScoredPolicy with a score method", "plugin")
    return found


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
