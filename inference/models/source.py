"""Where a job's model comes from. It imports no model library, so the driver can hold one."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from shardwork.connectors.stores.client import Stores
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.pinned_files import FilesPin, PinnedFiles, is_visible

if TYPE_CHECKING:
    from shardwork.inference.models.files import ModelFiles

OTHER_FRAMEWORKS = (".h5", ".msgpack", ".nemo", ".onnx", ".ot")
# What people and trainers leave beside a model.
_NOT_LOADED = (
    *("*.md", "*.log", "events.out.*", "optimizer.*", "scheduler.*", "rng_state*"),
    *("trainer_state.json", "training_args.bin", *(f"*{suffix}" for suffix in OTHER_FRAMEWORKS)),
)


def model_folder(stores: Stores, uri: str, pinned: FilesPin | None) -> PinnedFiles:
    """The files of a folder or bucket prefix that may be read when its model is loaded."""
    return PinnedFiles(stores, "backend.model", uri, pinned, _is_model_file)


def _is_model_file(name: str) -> bool:
    is_left_there = any(fnmatchcase(name, pattern) for pattern in _NOT_LOADED)
    return "/" not in name and is_visible(name) and not is_left_there


@dataclass(frozen=True)
class ModelSource:
    """A model's settings, and the way to its files. It can be pickled."""

    settings: ModelSettings
    stores: Stores
    pin: str | None
    """The hub commit that the output was begun with."""
    files_pin: FilesPin | None = None
    """What its folder or bucket prefix held when the run began."""

    def files(self) -> "ModelFiles":
        from shardwork.inference.models.files import HubFiles, StoredFiles

        model = self.settings.model
        if "://" in model:
            return StoredFiles(self.stores, model, self.files_pin)
        return HubFiles(model, self.pin or self.settings.revision)
