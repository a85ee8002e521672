"""Finds a class or a function that the user wrote."""

import importlib
import os
import sys
from typing import Any

from shardwork.connectors.errors import SetupError, describe

_NOT_IN_MAIN = (
    "Workers are other processes, which do not see your script or notebook. "
    "Put it in a module of its own, such as mine.py."
)


def is_reference(text: str) -> bool:
    """Whether it has the form module:name."""
    module, _, name = text.partition(":")
    return bool(module) and name.isidentifier() and "/" not in module and not module.endswith(".py")


def module_of(reference: str) -> str:
    return reference.partition(":")[0]


def import_reference(setting: str, reference: str, folder: str) -> Any:
    """Import `module:name`. `folder` is the driver's current directory."""
    module, _, name = reference.partition(":")
    # On another node the folder may not exist; there Ray's working directory has the module.
    if folder not in sys.path and os.path.isdir(folder):
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:
        reason = _NOT_IN_MAIN if module == "__main__" else describe(error)
        raise SetupError(
            f"{setting}: {reference} cannot be imported from {folder}. {reason}"
        ) from error
