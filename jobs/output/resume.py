"""Compares a job with the one that its output was made with, and refuses a change of results."""

import json
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
from pydantic_core import PydanticSerializationError

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.secrets import HIDDEN, find, redact
from shardwork.jobs.config.fields import changeable_settings, dotted
from shardwork.jobs.config.job import Job, same_backend, task_of
from shardwork.jobs.config.load import build_job, with_setting
from shardwork.jobs.output.format import (
    IDENTITY,
    Differences,
    SettingsChange,
    StoredJob,
    encode_schema,
)

# With another value of any of these, the job names another model.
_MODEL_SETTINGS = {"backend.type", "backend.model", "backend.revision"}


class ResolvedJob:
    """A job whose unset settings have the values that the output's earlier runs used."""

    def __init__(self, job: Job, earlier: StoredJob | None, folders: Sequence[str]) -> None:
        """Resolve `job` against the `earlier` one. `input.root` must hold the input's `folders`."""
        self.earlier = earlier
        given = _stored_settings(job, exclude_unset=True)
        changeable = changeable_settings(job)
        self._defaulted = [key for key in _stored_settings(job) if key not in given]

        settings = with_setting(job.model_dump(), "input.root", _root(job, earlier, folders))
        if earlier and same_backend(job, earlier.settings):
            inherited = set(earlier.defaulted).intersection(self._defaulted)
            for key in inherited - changeable - {"input.root"}:
                settings = with_setting(settings, key, earlier.settings[key])
        self.job = build_job(settings)
        self._settings = _stored_settings(self.job)

        self.differences: Differences = {}
        if not earlier:
            return
        for key, value in self._settings.items():
            # A setting that is newer than the output counts only if the user has given it.
            if key in changeable or not (key in earlier.settings or key in given):
                continue
            old = earlier.settings.get(key)
            if json.dumps(old, sort_keys=True) != json.dumps(value, sort_keys=True):
                self.differences[key] = (old, value)

    @property
    def pin(self) -> str | None:
        """The model's pinned commit, for as long as the job names the same model."""
        if not self.earlier or self.differences.keys() & _MODEL_SETTINGS:
            return None
        return self.earlier.commit

    def check_differences(self, *, allow_change: bool) -> None:
        """Raise SetupError if the output was made with other settings."""
        if self._changes_kind_of_row():
            raise SetupError(
                "An output cannot mix media files, a manifest's rows (input.media) and prepared "
                "rows. Use another output, or --overwrite."
            )
        if allow_change or not self.differences:
            return
        lines = [
            f"  {key}: {json.dumps(old)} -> {json.dumps(new)}"
            for key, (old, new) in self.differences.items()
        ]
        raise SetupError(
            "\n".join(["The output was made with other settings:", *lines])
            + "\nUse another output, --allow-change to keep the existing rows, "
            "or --overwrite to start again."
        )

    def to_store(self, schema: pa.Schema, pin: str | None) -> StoredJob:
        """What job.json is to hold."""
        changes = []
        defaulted = set(self._defaulted)
        identity = {IDENTITY: uuid.uuid4().hex}
        if self.earlier:
            changes = list(self.earlier.changes)
            # A job rebuilt from job.json gives every setting, though the user did not.
            defaulted |= set(self.earlier.defaulted) - self.differences.keys()
            identity = self.earlier.columns.metadata
        if self.differences:
            changes.append(SettingsChange(at=datetime.now(UTC), settings=self.differences))
        return StoredJob(
            settings=self._settings,
            defaulted=[key for key in self._settings if key in defaulted],
            with_secrets=keys_with_secrets(self.job),
            commit=pin,
            arrow_schema=encode_schema(schema.with_metadata(identity)),
            changes=changes,
        )

    def _changes_kind_of_row(self) -> bool:
        if "input.prepared" in self.differences:
            return True
        if "input.media" not in self.differences or task_of(self.job).media.is_record:
            return False
        return not all(self.differences["input.media"])


def with_columns(failed_rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """A part that has no success, with other columns for the answers that it lacks."""
    present = set(failed_rows.column_names)

    def column(field: pa.Field) -> Any:
        old = failed_rows[field.name] if field.name in present else None
        if old is None or old.null_count == len(old):
            return pa.nulls(len(failed_rows), field.type)
        return old.cast(field.type)

    return pa.table(list(map(column, schema)), schema=schema)


def keys_with_secrets(job: Job) -> list[str]:
    """The settings that hold a secret, and not merely the mark where one was."""
    keys = []
    for key, value in dotted(job.model_dump()).items():
        secrets = set(find({key.rpartition(".")[2]: value}))
        if secrets and HIDDEN not in secrets:
            keys.append(key)
    return keys


def _root(job: Job, earlier: StoredJob | None, folders: Sequence[str]) -> str | None:
    """`input.root`: the given one, the stored one while it fits, or the deepest that does."""

    def holds_all(root: str | None) -> bool:
        return all(uris.holds(root or "", folder) for folder in folders)

    if job.input.root:
        root = uris.redact(job.input.root)
        if not holds_all(root):
            raise SetupError(f"input.root: {uris.display(root)} does not hold all of input.uri.")
        return root
    if earlier and holds_all(earlier.settings["input.root"]):
        stored: str | None = earlier.settings["input.root"]
        return stored
    return uris.deepest_folder(folders) or None


def _stored_settings(job: Job, *, exclude_unset: bool = False) -> dict[str, Any]:
    try:
        nested = redact(job.model_dump(mode="json", exclude_unset=exclude_unset))
    except PydanticSerializationError as error:
        raise SetupError(f"backend.options can hold only JSON values. {error}") from None
    return dotted(nested)
