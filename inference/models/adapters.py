"""A PEFT adapter with its base model, as the files of one model. Each machine merges them once."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardwork.connectors.errors import FatalError, SetupError, describe, needs_extra
from shardwork.inference.models.checkpoint import ADAPTER_CONFIG, WEIGHT_FILES, read_json
from shardwork.inference.models.files import HubFiles, StoredFiles
from shardwork.inference.pinned_files import cache_folder

PIN_SEPARATOR = "+"
"""Between the adapter's commit and its base's. Either is empty if it is not on the hub."""

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")
# The files of each of these describe one thing, so they come from one folder.
_SETS_OF_FILES = (
    ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json"),
    ("processor_config.json", "preprocessor_config.json"),
)


def base_of(adapter: HubFiles | StoredFiles) -> str | None:
    """The model that an adapter was trained on. None if its weights lie beside the adapter."""
    if any(adapter.has(name + end) for name in WEIGHT_FILES for end in ("", ".index.json")):
        return None
    base = read_json(adapter.file, ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base or (base.startswith(("/", ".", "~")) and not os.path.isdir(base)):
        raise SetupError(
            f"backend.model: this is a PEFT adapter, and its base model ({base}) is not there. Set "
            f"base_model_name_or_path in {ADAPTER_CONFIG}, or put the base model's files beside it."
        )
    return str(base)


class AdaptedFiles:
    """The adapter's own files, such as a tokenizer, come before those of its base."""

    def __init__(self, adapter: HubFiles | StoredFiles, base: HubFiles | StoredFiles) -> None:
        self._adapter = adapter
        self._base = base

    def pin(self) -> str:
        if not any(map(self._adapter.has, ADAPTER_WEIGHTS)):
            raise SetupError(f"backend.model: the PEFT adapter has no {ADAPTER_WEIGHTS[0]}.")
        base = None if self._base is self._adapter else self._base.pin()
        return f"{self._adapter.pin(ADAPTER_CONFIG) or ''}{PIN_SEPARATOR}{base or ''}"

    def file(self, name: str) -> Path | None:
        if name.endswith(_WEIGHT_SUFFIXES):
            return path if (path := self.folder() / name).exists() else None
        return (self._adapter if _is_replaced(name, self._adapter.has) else self._base).file(name)

    def card(self) -> bytes:
        return self._adapter.card()

    def folder(self, weights: bool = True) -> Path:
        identity = repr([self._adapter.identity(), self._base.identity(), weights])
        folder = cache_folder(hashlib.sha256(identity.encode()).hexdigest()[:32]) / "merged"
        if folder.exists():
            return folder
        sources = self._base.folder(weights), self._adapter.folder(weights)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with (
                FileLock(folder.with_name("lock")),
                tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
            ):
                if not folder.exists():
                    merged = _assemble(*sources, Path(scratch), weights=weights)
                    self.check_unchanged()
                    merged.rename(folder)
        except OSError as error:
            raise FatalError(
                f"backend.model: the adapter cannot be merged in {folder.parent}: {error}. Set "
                "XDG_CACHE_HOME to a folder that can hold the model."
            ) from error
        return folder

    def check_unchanged(self) -> None:
        self._adapter.check_unchanged()
        self._base.check_unchanged()


def _is_replaced(name: str, adapter_has: Callable[[str], bool]) -> bool:
    names = next((names for names in _SETS_OF_FILES if name in names), (name,))
    return any(map(adapter_has, names))


def _assemble(base: Path, adapter: Path, scratch: Path, *, weights: bool) -> Path:
    """Make a folder with the merged model below `scratch`."""
    merged, plain = scratch / "merged", scratch / "base"
    merged.mkdir()
    own = {file.name: file for file in _model_files(adapter)}
    kept = [file for file in _model_files(base) if not _is_replaced(file.name, own.__contains__)]
    for file in [*kept, *own.values()]:
        if not file.name.endswith(_WEIGHT_SUFFIXES):
            shutil.copyfile(file, merged / file.name)
    if weights:
        # transformers would itself load an adapter that it found beside the weights.
        plain.mkdir()
        for file in _model_files(base):
            (plain / file.name).symlink_to(file.resolve())
        _merged_model(plain, adapter).save_pretrained(scratch / "saved")
        for file in (scratch / "saved").iterdir():
            if file.name.endswith(_WEIGHT_SUFFIXES) or file.name == "config.json":
                file.replace(merged / file.name)
    return merged


def _model_files(folder: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if file.is_file()]
    return [file for file in files if file.name not in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)]


def _merged_model(base: Path, adapter: Path) -> Any:
    import torch
    import transformers

    with needs_extra("torch", "A PEFT adapter"):
        import peft

    try:
        (architecture, *_) = transformers.AutoConfig.from_pretrained(base).architectures
        model = getattr(transformers, architecture).from_pretrained(base, dtype=torch.float32)
        _fit_embeddings(model, peft.load_peft_weights(str(adapter), "cpu"))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload(safe_merge=True)
    except MemoryError:
        raise
    except Exception as error:
        raise SetupError(
            "backend.model: the PEFT adapter cannot be merged into its base model. Save a merged "
            f"model, or use the python backend. {describe(error)}"
        ) from error


def _fit_embeddings(model: Any, trained: dict[str, Any]) -> None:
    """An adapter may have added tokens, and may change one of two tables that the base ties."""
    tables = {
        name: t for name, t in trained.items() if "embed_tokens" in name or "proj_out" in name
    }
    if not tables:
        return
    whole = [
        len(t) for name, t in tables.items() if name.endswith(".weight") and "lora" not in name
    ]
    if whole:
        model.resize_token_embeddings(max(whole), mean_resizing=False)
    head = model.get_output_embeddings()
    head.weight = type(head.weight)(head.weight.detach().clone())
    model.config.tie_word_embeddings = False
