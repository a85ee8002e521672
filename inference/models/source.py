"""Where a job's model comes from. It imports no model library, so the driver can hold one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwork.connectors.stores.client import Stores
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.pinned_files import FilesPin

if TYPE_CHECKING:
    from shardwork.inference.models.files import ModelFiles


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
