"""The settings that an output was made with, and which of them may change."""

import base64
import json
import os
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError
from shardwork.connectors.secrets import HIDDEN, find, redact
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, with_setting

FORMAT = 1
IDENTITY = b"shardwork.output"
"""In the schema's metadata, and so in each part: what tells one output from another."""

_FREE = (
    *("resources.", "limits.", "output", "input.uri", "input.on_change"),
    *("backend.batch_size", "backend.request.batch_size", "backend.max_response_bytes"),
    *("backend.request.max_bytes", "container.", "backend.staging", "backend.service_account"),
    *("backend.instance_", "backend.concurrency", "backend.timeout", "backend.kms_key"),
    *("backend.machine_type", "backend.replicas", "backend.accelerator_"),
    *("backend.rate", "backend.endpoint_url", "backend.api_key", "backend.headers"),
)
_SECTIONS = ("input", "backend", "backend.request", "resources", "limits", "container")

Differences = dict[str, tuple[Any, Any]]
"""The old and the new value of each setting that differs."""


class Change(BaseModel):
    at: datetime
    settings: Differences


class StoredJob(BaseModel):
    """`_shardwork/job.json`."""

    format: int = FORMAT
    settings: dict[str, Any]
    """By dotted name, with defaults resolved and secrets removed."""
    defaulted: list[str]
    """The settings that the user left unset. Later releases keep to their stored values."""
    with_secrets: list[str] = []
    """The settings from which a secret was removed."""
    commit: str | None = None
    arrow_schema: str
    changes: list[Change] = []

    @property
    def columns(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.arrow_schema)))

    def nested_settings(self) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for key, value in self.settings.items():
            if value != HIDDEN:
                nested = with_setting(nested, key, value)
        return nested


class ResolvedJob:
    """A job reconciled with the output's earlier runs."""

    def __init__(self, job: Job, earlier: StoredJob | None, folders: Sequence[str]) -> None:
        """`folders` are what the root must hold."""
        self.earlier = earlier
        given = _flat(job, exclude_unset=True)
        self._defaulted = [key for key in _flat(job) if key not in given]
        settings = with_setting(job.model_dump(), "input.root", _root(job, earlier, folders))
        if earlier and earlier.settings["backend.type"] == job.backend.type:
            for key in set(earlier.defaulted).intersection(self._defaulted) - {"input.root"}:
                if not key.startswith(_FREE):
                    settings = with_setting(settings, key, earlier.settings[key])
        self.job = build_job(settings)
        self._settings = _flat(self.job)
        self.differences: Differences = {
            key: (earlier.settings.get(key), value)
            for key, value in self._settings.items()
            if earlier
            and not key.startswith(_FREE)
            and (key in earlier.settings or key in given)
            and json.dumps(earlier.settings.get(key), sort_keys=True)
            != json.dumps(value, sort_keys=True)
        }

    @property
    def commit(self) -> str | None:
        """The pin, for as long as the job names the same model."""
        renamed = self.differences.keys() & {"backend.type", "backend.model", "backend.revision"}
        return self.earlier.commit if self.earlier and not renamed else None

    def refuse_differences(self, allowed: bool) -> None:
        media = self.differences.get("input.media", (1, 1))
        if (self.job.task != "predict" and not all(media)) or "input.prepared" in self.differences:
            raise SetupError(
                "An output cannot mix media files, a manifest's rows (input.media) and prepared "
                "rows. Use another output, or --overwrite."
            )
        if allowed or not self.differences:
            return
        lines = [
            f"  {key}: {json.dumps(old)} -> {json.dumps(new)}"
            for key, (old, new) in self.differences.items()
        ]
        raise SetupError(
            "\n".join(["The output was made with other settings:", *lines])
            + "\nUse another output, --allow-change to keep the rows that have landed, "
            "or --overwrite to start again."
        )

    def stored_job(self, schema: pa.Schema, commit: str | None) -> StoredJob:
        changes, defaulted = [], set(self._defaulted)
        if self.earlier:
            changes = list(self.earlier.changes)
            # A job rebuilt from this state gives every setting, though the user did not.
            defaulted |= set(self.earlier.defaulted) - self.differences.keys()
        if self.differences:
            changes.append(Change(at=datetime.now(UTC), settings=self.differences))
        identity = self.earlier.columns.metadata if self.earlier else {IDENTITY: uuid.uuid4().hex}
        return StoredJob(
            settings=self._settings,
            defaulted=[key for key in self._settings if key in defaulted],
            with_secrets=keys_with_secrets(self.job),
            commit=commit,
            arrow_schema=base64.b64encode(schema.with_metadata(identity).serialize()).decode(),
            changes=changes,
        )


def anchored(job: Job) -> Job:
    """The job with full URIs, so that it means the same in any directory and on any node."""
    places: dict[str, Any] = {"uri": [uris.absolute(uri) for uri in job.input.uri]}
    if job.input.root:
        places["root"] = uris.absolute(job.input.root)
    update = {"input": job.input.model_copy(update=places), "output": uris.absolute(job.output)}
    model = job.backend.model if job.backend.type == "torch" else ""
    if "://" in model or model.startswith(("/", ".", "~")) or os.path.isdir(model):
        update["backend"] = job.backend.model_copy(update={"model": uris.absolute(model)})
    return job.model_copy(update=update)


def keys_with_secrets(job: Job) -> list[str]:
    """The settings that hold a secret, and not merely the mark where one was."""
    settings = _dotted(job.model_dump()).items()
    found = {key: set(find({key.rpartition(".")[2]: value})) for key, value in settings}
    return [key for key, values in found.items() if values and HIDDEN not in values]


def _root(job: Job, earlier: StoredJob | None, folders: Sequence[str]) -> str | None:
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


def _flat(job: Job, exclude_unset: bool = False) -> dict[str, Any]:
    try:
        nested = redact(job.model_dump(mode="json", exclude_unset=exclude_unset))
    except PydanticSerializationError as error:
        raise SetupError(f"backend.options can hold only JSON values. {error}") from None
    return _dotted(nested)


def _dotted(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = prefix + name
        flat |= _dotted(value, f"{key}.") if key in _SECTIONS else {key: value}
    return flat
