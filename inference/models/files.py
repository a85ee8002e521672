"""Finds a model's files on the hub, in a folder or in a bucket, and brings them to this machine."""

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

_WEIGHTS = (".safetensors", ".bin")
OTHER_FRAMEWORKS = (".h5", ".msgpack", ".nemo", ".onnx", ".ot")


class HubFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def pin(self) -> str | None:
        """The commit that the revision names now. Later look-ups stay on it."""
        if config := self.file("config.json"):
            self._revision = config.parent.name
        return self._revision

    def file(self, name: str) -> Path | None:
        with self._translate_errors():
            try:
                return Path(hf_hub_download(self._name, name, revision=self._revision))
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                # Of a model whose config is there, a file is missing if the cache lacks it
                # offline, or if a mirror of the hub answers with a bare 404.
                cause = error.__cause__
                gone = (
                    isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
                )
                if (gone or is_offline_mode()) and name != "config.json":
                    return None
                raise

    def folder(self, weights: bool = True) -> Path:
        unwanted = [f"*{suffix}" for suffix in _WEIGHTS + OTHER_FRAMEWORKS]
        if weights:
            safe = self.file("model.safetensors") or self.file("model.safetensors.index.json")
            unwanted.remove("*.safetensors" if safe else "*.bin")
        with self._translate_errors():
            path = snapshot_download(self._name, revision=self._revision, ignore_patterns=unwanted)
        return Path(path)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise SetupError(f"backend.revision: {self._name} has no {self._revision}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise SetupError(
                f"backend.model: {self._name} is no folder here, and no hub model that you can "
                "read. For a private or gated model, set HF_TOKEN."
            ) from error
        except Exception as error:
            raise FatalError(
                f"backend.model: {self._name} is no folder here, and the hub did not serve it. "
                f"Check the name and HF_TOKEN. {describe(error.__cause__ or error).splitlines()[0]}"
            ) from error


class StoredFiles:
    """A folder, used in place, or a bucket prefix, copied once per machine and version."""

    def __init__(self, stores: Stores, uri: str) -> None:
        self._stores = stores
        try:
            found = {uris.below(uri, entry.uri): entry for entry in stores.list(uri + "/")}
        except StoreError as error:
            raise SetupError(f"backend.model: {error}") from error
        self._entries = {name: entry for name, entry in found.items() if "/" not in name}
        self._local = uris.scheme(uri) == "file"
        self._folder = Path(uris.display(uri)) if self._local else _cache(self._entries.values())

    def pin(self) -> None:
        return None

    def file(self, name: str) -> Path | None:
        if name not in self._entries:
            return None
        path = self._folder / name
        if not self._local:
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    self._download(self._entries[name], path)
        return path

    def folder(self, weights: bool = True) -> Path:
        for name in self._entries:
            if not name.endswith(OTHER_FRAMEWORKS + (() if weights else _WEIGHTS)):
                self.file(name)
        return self._folder

    def _download(self, entry: Entry, path: Path) -> None:
        with self._stores.open(entry.uri, entry.size) as source, open(f"{path}.tmp", "wb") as copy:
            shutil.copyfileobj(source, copy, 32 << 20)
        os.replace(f"{path}.tmp", path)


ModelFiles = HubFiles | StoredFiles


def _cache(entries: Collection[Entry]) -> Path:
    digest = hashlib.sha256(repr(sorted(entries)).encode()).hexdigest()[:24]
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "shardwork", "models", digest)
