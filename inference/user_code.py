"""Finds a class or a function that the user wrote."""

import ast
import hashlib
import importlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwork.connectors.errors import FatalError, SetupError, describe
from shardwork.inference.import_timeout import ImportHangs, import_within
from shardwork.inference.user_objects import object_digest

_NOT_IN_MAIN = (
    "Workers are other processes, which do not see your script or notebook. "
    "Put it in a module of its own, such as mine.py, or give the object itself in Python."
)


def is_reference(text: str) -> bool:
    """Whether it has the form module:name."""
    module, _, name = text.partition(":")
    return bool(module) and name.isidentifier() and "/" not in module and not module.endswith(".py")


def module_of(reference: str) -> str:
    return reference.partition(":")[0]


def import_reference(
    setting: str,
    reference: str,
    folder: str,
    timeout: float | None = None,
    objects: Mapping[str, bytes] | None = None,
) -> Any:
    """Import `module:name`, or unpickle it from `objects`. `folder` is the driver's current one.

    Raises FatalError if the import makes no progress for `timeout` seconds.
    """
    module, _, name = reference.partition(":")
    # On another node the folder may not exist; there Ray's working directory has the module.
    if folder not in sys.path and os.path.isdir(folder):
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    load = partial(import_within, timeout=timeout) if timeout else importlib.import_module
    try:
        if objects and reference in objects:
            return pickle.loads(objects[reference])
        return getattr(load(module), name)
    except ImportHangs:
        raise FatalError(
            f"{setting}: importing {module} has made no progress for {timeout:g} s. Move slow work "
            "out of the module's top level, or raise limits.row_timeout."
        ) from None
    except (Exception, SystemExit) as error:
        reason = (
            _NOT_IN_MAIN
            if module == "__main__" and reference not in (objects or ())
            else describe(error)
        )
        raise SetupError(
            f"{setting}: {reference} cannot be imported from {folder}. {reason}"
        ) from error


def code_digest(
    modules: Iterable[str], folder: str, objects: Mapping[str, bytes] | None = None
) -> str:
    """A digest of these imported modules, and of those below `folder` that they import in turn.

    Comments and layout do not count. A name among the `objects` is that object, and no module.
    """
    sources: dict[str, str] = {}
    pending = list(modules)
    while pending:
        name = pending.pop()
        if objects and name in objects:
            sources[name] = object_digest(pickle.loads(objects[name]))
        module = sys.modules.get(name)
        if name in sources or not module:
            continue
        sources[name] = ""
        with suppress(OSError, SyntaxError, ValueError, ImportError, RecursionError):
            tree = ast.parse(Path(vars(module).get("__file__") or "").read_bytes())
            sources[name] = ast.unparse(tree)
            pending += [other for other in _imports(tree, module) if _is_users(other, folder)]
    return hashlib.sha256(ascii(sorted(sources.items())).encode()).hexdigest()[:32]


def _imports(node: ast.AST, module: ModuleType) -> Iterator[str]:
    """The names that may be modules among those imported outside any function."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        relative = "." * node.level + (node.module or "")
        parent = importlib.util.resolve_name(relative, module.__package__)
        yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, module)


def _is_users(name: str, folder: str) -> bool:
    """Whether a module was imported from the folder itself, and not from a venv inside it."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    top_level = name.partition(".")[0]
    if not isinstance(file, str) or top_level == "shardwork":
        return False
    return Path(file).with_suffix("").is_relative_to(Path(folder, top_level))
