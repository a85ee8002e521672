"""Access to a model's files on the Hugging Face Hub, in a local folder or in a bucket."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from huggingface_hub import errors, hf_hub_download, is_offline_mode, snapshot_download

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError, StoreError, describe
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
OTHER_FRAMEWORKS = (".h5", ".msgpack", ".nemo", ".onnx", ".ot")


class HubFiles:
    """The files of a model on the Hugging Face Hub, downloaded to the Hub's cache on demand."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def pin(self) -> str | None:
        """Resolve the revision to a commit and return it. Later downloads use that commit."""
        if config := self.file("config.json"):
            self._revision = config.parent.name
        return self._revision

    def file(self, name: str) -> Path | None:
        """Return the local path of a file, or None if the model does not have it."""
        with self._translate_errors():
            try:
                return Path(hf_hub_download(self._name, name, revision=self._revision))
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                # Once the config is found, another file counts as absent if the cache lacks it
                # offline, or if a mirror of the Hub answers with a bare 404.
                if name != "config.json" and (_is_404(error.__cause__) or is_offline_mode()):
                    return None
                raise

    def folder(self, weights: bool = True) -> Path:
        """Return a local folder with the model's files, optionally without its weights."""
        ignored = [f"*{suffix}" for suffix in _WEIGHT_SUFFIXES + OTHER_FRAMEWORKS]
        if weights:
            safetensors = self.file("model.safetensors") or self.file(
                "model.safetensors.index.json"
            )
            ignored.remove("*.safetensors" if safetensors else "*.bin")
        with self._translate_errors():
            path = snapshot_download(self._name, revision=self._revision, ignore_patterns=ignored)
        return Path(path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise SetupError(f"backend.revision: {self._name} has no {self._revision}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise SetupError(
                f"backend.model: {self._name} is neither a local folder nor a hub model that you "
                "can read. For a private or gated model, set HF_TOKEN."
            ) from error
        except Exception as error:
            reason = describe(error.__cause__ or error).splitlines()[0]
            raise FatalError(
                f"backend.model: {self._name} is not a local folder, and downloading it from the "
                f"hub failed. Check the name and HF_TOKEN. {reason}"
            ) from error


class StoredFiles:
    """The files of a model in a local folder or under a bucket prefix.

    A folder is used in place. A bucket's files are copied once per machine and version.
    """

    def __init__(self, stores: Stores, uri: str) -> None:
        self._stores = stores
        try:
            entries = {uris.below(uri, entry.uri): entry for entry in stores.list(uri + "/")}
        except StoreError as error:
            raise SetupError(f"backend.model: {error}") from error
        self._entries = {name: entry for name, entry in entries.items() if "/" not in name}
        self._is_local = uris.scheme(uri) == "file"
        if self._is_local:
            self._folder = Path(uris.display(uri))
        else:
            self._folder = _cache_folder(self._entries.values())

    def pin(self) -> None:
        """Return None, since only hub models have commits."""
        return

    def file(self, name: str) -> Path | None:
        """Return the local path of a file, or None if the model does not have it."""
        if name not in self._entries:
            return None
        path = self._folder / name
        if not self._is_local:
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    self._download(self._entries[name], path)
        return path

    def folder(self, weights: bool = True) -> Path:
        """Return a local folder with the model's files, optionally without its weights."""
        ignored = OTHER_FRAMEWORKS if weights else OTHER_FRAMEWORKS + _WEIGHT_SUFFIXES
        for name in self._entries:
            if not name.endswith(ignored):
                self.file(name)
        return self._folder

    def _download(self, entry: Entry, path: Path) -> None:
        with self._stores.open(entry.uri, entry.size) as source, open(f"{path}.tmp", "wb") as copy:
            shutil.copyfileobj(source, copy, 32 << 20)
        os.replace(f"{path}.tmp", path)


ModelFiles = HubFiles | StoredFiles


def _is_404(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def _cache_folder(entries: Collection[Entry]) -> Path:
    """Return a cache folder whose name changes whenever one of the files does."""
    digest = hashlib.sha256(repr(sorted(entries)).encode()).hexdigest()[:24]
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "shardwork", "models", digest)
