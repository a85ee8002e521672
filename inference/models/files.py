"""Access to a model's files on the Hugging Face Hub, in a local folder or in a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)

from shardwork.connectors.errors import FatalError, SetupError, StoreError, describe
from shardwork.connectors.stores.client import Stores
from shardwork.inference.models.checkpoint import ADAPTER_CONFIG, TOKENIZER_FILES, weight_files
from shardwork.inference.models.folder import OTHER_FRAMEWORKS, model_folder
from shardwork.inference.pinned_files import FilesPin

_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_WEIGHTS = (*_SAFETENSORS, "pytorch_model.bin", "pytorch_model.bin.index.json")
_USUAL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *TOKENIZER_FILES),
    "merges.txt",
)


class ModelFiles(Protocol):
    """A model's files, wherever they are."""

    def pin(self) -> str | None:
        """Resolve a hub revision to a commit and return it. Later downloads use that commit."""

    def file(self, name: str) -> Path | None:
        """Return the local path of a file, or None if the model does not have it."""

    def card(self) -> bytes:
        """Its README.md, which is empty if it has none."""

    def folder(self, weights: bool = True) -> Path:
        """Return a local folder with the model's files, optionally without its weights."""

    def check_unchanged(self) -> None:
        """Raise FatalError if the files have changed while they were loaded."""


class HubFiles:
    """The files of a model on the Hugging Face Hub, downloaded to the Hub's cache on demand."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision

    def pin(self, name: str = "config.json") -> str | None:
        """`name` is a file that the model is sure to have."""
        if config := self.file(name):
            self._revision = config.parent.name
        return self._revision

    def identity(self) -> object:
        return self._name, self._revision

    def has(self, name: str) -> bool:
        """Whether there is such a file. If the hub cannot be reached, the cache tells."""
        in_cache = partial(try_to_load_from_cache, self._name, revision=self._revision)
        with self._translate_errors():
            if cached := in_cache(name):
                return isinstance(cached, str)
            if is_offline_mode():
                return False
            try:
                get_hf_file_metadata(hf_hub_url(self._name, name, revision=self._revision))
            except Exception as error:
                if _is_404(error) or any(isinstance(in_cache(one), str) for one in _WEIGHTS):
                    return False
                raise
        return True

    def card(self) -> bytes:
        # A cached model must load while the hub is away.
        with suppress(FatalError):
            if path := self.file("README.md"):
                return path.read_bytes()
        return b""

    def file(self, name: str) -> Path | None:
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
        if is_offline_mode():
            return self._cached_folder(weights)
        ignored = [f"*{suffix}" for suffix in _WEIGHT_SUFFIXES + OTHER_FRAMEWORKS]
        if weights:
            safetensors = any(map(self.file, _SAFETENSORS))
            ignored.remove("*.safetensors" if safetensors else "*.bin")
        with self._translate_errors():
            try:
                path = snapshot_download(
                    self._name, revision=self._revision, ignore_patterns=ignored
                )
                return Path(path)
            except Exception as error:
                if not (_is_404(error) or _is_404(error.__cause__)):
                    raise
        # A mirror of the Hub may serve a model's files, and no list of them.
        found = [path for path in map(self.file, _USUAL_FILES) if path]
        return (weight_files(self.file) if weights else found)[0].parent

    def check_unchanged(self) -> None:
        """A commit never changes."""

    def _cached_folder(self, weights: bool) -> Path:
        """The cache as it is. transformers puts only the files there that it has loaded."""
        config = self.file(ADAPTER_CONFIG) or self.file("config.json")
        has_weights = config and any(
            file.name.endswith(_WEIGHT_SUFFIXES) for file in config.parent.iterdir()
        )
        if not config or (weights and not has_weights):
            raise FatalError(
                f"backend.model: the weights of {self._name} are not in the hub's cache, and "
                "HF_HUB_OFFLINE is set. Run once without it."
            )
        return config.parent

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
                f"hub failed. Check the name and HF_TOKEN, or to use only the cache, set "
                f"HF_HUB_OFFLINE=1. {reason}"
            ) from error


class StoredFiles:
    """The files of a model in a local folder or under a bucket prefix, fetched on demand."""

    def __init__(self, stores: Stores, uri: str, pinned: FilesPin | None = None) -> None:
        self._files = model_folder(stores, uri, pinned)

    def pin(self, name: str = "") -> None:
        """Return None, since only hub models have commits."""
        return

    def identity(self) -> object:
        return self._files.stamp

    def has(self, name: str) -> bool:
        return name in self._files.names

    def card(self) -> bytes:
        try:
            return self._files.stores.read(f"{self._files.location}/README.md")
        except StoreError as error:
            if error.cause == "unavailable":
                raise
            return b""

    def file(self, name: str) -> Path | None:
        return self._files.path([name]) / name if self.has(name) else None

    def folder(self, weights: bool = True) -> Path:
        names = self._files.names
        return self._files.path(n for n in names if weights or not n.endswith(_WEIGHT_SUFFIXES))

    def check_unchanged(self) -> None:
        self._files.check_unchanged()


def _is_404(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
