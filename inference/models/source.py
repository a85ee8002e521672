"""Where a job's model comes from. It imports no model library, so the driver can hold one."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwork.connectors import uris
from shardwork.connectors.stores.client import Stores
from shardwork.inference.models.checkpoint import ADAPTER_CONFIG, read_json
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.pinned_files import FilesPin

if TYPE_CHECKING:
    from shardwork.inference.models.files import HubFiles, ModelFiles, StoredFiles

BASE_SETTING = "backend.model.base"
"""The name under which an adapter's base model is pinned, if that is in a folder."""


def is_path(model: str) -> bool:
    """Whether a model's name is a folder's or a bucket prefix's, and not the hub's."""
    return "://" in model or model.startswith(("/", ".", "~")) or os.path.isdir(model)


@dataclass(frozen=True)
class ModelSource:
    """A model's settings, and the way to its files. It can be pickled."""

    settings: ModelSettings
    stores: Stores
    pin: str | None
    """The hub commit that the output was begun with. For an adapter, also its base's."""
    files_pin: FilesPin | None = None
    """What its folder or bucket prefix held when the run began."""
    base_pin: FilesPin | None = None
    was_unadapted: bool = False
    """Whether the output is of release 0.1.0, which ignored an adapter beside the weights."""

    def files(self) -> "ModelFiles":
        from shardwork.inference.models import adapters
        from shardwork.inference.models.files import HubFiles, StoredFiles

        commit, is_adapter, base_commit = (self.pin or "").partition(adapters.PIN_SEPARATOR)
        own = self._own_files(commit)
        # A pinned commit is loaded with no question to the hub.
        if (commit and not is_adapter) or not own.has(ADAPTER_CONFIG):
            return own
        if not (base := adapters.base_of(own)):
            applies = not self.was_unadapted and any(map(own.has, adapters.ADAPTER_WEIGHTS))
            return adapters.AdaptedFiles(own, own) if applies else own
        if is_path(base):
            return adapters.AdaptedFiles(
                own, StoredFiles(self.stores, uris.absolute(base), self.base_pin)
            )
        revision = base_commit or read_json(own.file, ADAPTER_CONFIG).get("revision")
        return adapters.AdaptedFiles(own, HubFiles(base, revision))

    def base_folder(self) -> str | None:
        """For an adapter in a folder: that of its base model, unless it is on the hub."""
        from shardwork.inference.models import adapters

        own = self._own_files("")
        base = adapters.base_of(own) if own.has(ADAPTER_CONFIG) else None
        return uris.absolute(base) if base and is_path(base) else None

    def _own_files(self, commit: str) -> "HubFiles | StoredFiles":
        from shardwork.inference.models.files import HubFiles, StoredFiles

        model = self.settings.model
        if "://" in model:
            return StoredFiles(self.stores, model, self.files_pin)
        return HubFiles(model, commit or self.settings.revision)
