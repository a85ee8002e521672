"""Which files of a folder or a bucket prefix make up the model in it."""

import re
from fnmatch import fnmatchcase

from shardwork.connectors.stores.client import Stores
from shardwork.inference.pinned_files import FilesPin, PinnedFiles, is_visible

OTHER_FRAMEWORKS = (".h5", ".msgpack", ".nemo", ".onnx", ".ot")
# What people and trainers leave beside a model.
_NOT_LOADED = (
    *("*.md", "*.log", "events.out.*", "optimizer.*", "scheduler.*", "rng_state*"),
    *("trainer_state.json", "training_args.bin", *(f"*{suffix}" for suffix in OTHER_FRAMEWORKS)),
)


def model_folder(
    stores: Stores, uri: str, pinned: FilesPin | None, setting: str = "backend.model"
) -> PinnedFiles:
    """The files of a folder or bucket prefix that may be read when its model is loaded."""
    return PinnedFiles(stores, setting, uri, pinned, _is_model_file, "config.json")


def is_in_module(name: str) -> bool:
    """Whether a path is that of a file in a sentence-transformers module's own folder."""
    return bool(re.fullmatch(r"\d+_(Pooling|Dense|Normalize)/[^/]+", name))


def _is_model_file(name: str) -> bool:
    is_left_there = any(fnmatchcase(name, pattern) for pattern in _NOT_LOADED)
    return ("/" not in name or is_in_module(name)) and is_visible(name) and not is_left_there
