"""Compares a job with the one that its output was made with, and refuses a change of results."""

import json
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import reduce
from typing import Any

import pyarrow as pa
from pydantic_core import PydanticSerializationError

from shardwork.connectors import secrets, uris
from shardwork.connectors.errors import SetupError
from shardwork.inference.backends.base import UNRECORDED
from shardwork.inference.pinned_files import FilesPin, PinnedFiles
from shardwork.jobs.config.fields import changeable_settings, dotted
from shardwork.jobs.config.input import id_is_key, with_id_as_key
from shardwork.jobs.config.job import (
    Job,
    build_backend,
    objects_of,
    same_backend,
    task_of,
    with_objects,
)
from shardwork.jobs.config.load import build_job, with_setting
from shardwork.jobs.output.format import (
    CODE,
    CONTENT,
    FORMAT,
    IDENTITY,
    PARTITIONED_FORMAT,
    Differences,
    SettingsChange,
    StoredJob,
    StoredPin,
    encode_schema,
)
from shardwork.jobs.output.schema import check_same_columns, input_columns, without

READING_SETTINGS = {"backend.response", "backend.keep_response", "clean", "steps", "drop"}
"""These say only how answers are read, so they may change until one has been accepted."""

# With another value of any of these, the job names another model.
_MODEL_SETTINGS = {"backend.type", "backend.model", "backend.revision"}
_PRECISION_SETTINGS = {
    *_MODEL_SETTINGS,
    "backend.dtype",
    "backend.generate",
    "backend.mode",
    "backend.trust_remote_code",
    "backend.model" + CONTENT,
}
# The settings that name the code of each digest.
_CODE_SETTINGS = {"backend": "backend.class", "clean": "clean", "steps": "steps"}


class ResolvedJob:
    """A job whose unset settings have the values that the output's earlier runs used."""

    def __init__(
        self,
        job: Job,
        earlier: StoredJob | None,
        folders: Sequence[str],
        *,
        has_success: bool = True,
    ) -> None:
        """Resolve `job` against the `earlier` one. `input.root` must hold the input's `folders`."""
        self.earlier = earlier
        self.has_success = has_success
        given = _stored_settings(job, exclude_unset=True)
        changeable = changeable_settings(job)
        self._defaulted = [key for key in _stored_settings(job) if key not in given]

        settings = with_setting(job.model_dump(), "input.root", _root(job, earlier, folders))
        if earlier and same_backend(job, earlier.settings):
            inherited = set(earlier.defaulted).intersection(self._defaulted)
            for key in inherited - changeable - {"input.root"}:
                settings = with_setting(settings, key, earlier.settings[key])
        self.job = with_objects(
            build_job(_with_earlier_secrets(settings, earlier)), objects_of(job)
        )
        self.upstream = earlier.upstream if earlier else None
        if earlier and not earlier.id_is_path and earlier.settings["input.id"] == job.input.id:
            self.job = self.job.model_copy(update={"input": with_id_as_key(self.job.input)})
        self._settings = _stored_settings(self.job)
        self._secrets = list(secrets.find(self.job.model_dump()))
        self._files = dict(earlier.files) if earlier else {}
        self.step_commits = dict(earlier.step_commits) if earlier else {}
        self._code = dict(earlier.code) if earlier else {}

        self.differences: Differences = {}
        self._accepted = set() if has_success else set(READING_SETTINGS)
        if not earlier:
            return
        for key, value in self._settings.items():
            # A setting that is newer than the output counts only if the user has made use of it.
            is_used = key in given and not _has_default(self.job, key)
            if key in changeable or not (key in earlier.settings or is_used):
                continue
            old = earlier.settings.get(key)
            # A secret is not compared, whichever of the two took it for one.
            compared = secrets.hide_like(old, value), secrets.hide_like(value, old)
            if len({json.dumps(one, sort_keys=True) for one in compared}) > 1:
                self.differences[key] = (self._without_secrets(key, old), value)

    @property
    def pin(self) -> str | None:
        """The model's pinned commit, for as long as the job names the same model."""
        if not self.earlier or self.differences.keys() & _MODEL_SETTINGS:
            return None
        return self.earlier.commit

    @property
    def reads_elsewhere(self) -> bool:
        """Whether the input is not where the output's last run read it."""
        before = self.earlier.settings if self.earlier else self._settings
        return any(before[key] != self._settings[key] for key in ("input.uri", "input.root"))

    @property
    def precision(self) -> str | None:
        """The one that the output keeps to. None if it is yet to be chosen."""
        if not self.earlier or self.differences.keys() & _PRECISION_SETTINGS:
            return None
        return self.earlier.precision or UNRECORDED

    def pin_files(self, files: Sequence[PinnedFiles]) -> dict[str, FilesPin]:
        """Pin the model's files. Other bytes are a difference, and another path alone is none."""
        earlier = self.earlier.files if self.earlier else {}
        known = {key: FilesPin(pin.stamp, pin.content) for key, pin in earlier.items()}
        pins = {one.setting: one.pin(known.get(one.setting)) for one in files}
        self._files = {key: StoredPin(**pin._asdict()) for key, pin in pins.items()}
        for key in pins.keys() & known.keys():
            if pins[key].content != known[key].content:
                self.differences[key + CONTENT] = (known[key].content, pins[key].content)
        for setting in set(map(_setting_of, pins)):
            old, new = (
                {key: pin.content for key, pin in some.items() if _setting_of(key) == setting}
                for some in (known, pins)
            )
            if old == new:
                self.differences.pop(setting, None)
        return pins

    def record_code(self, digests: dict[str, str]) -> list[str]:
        """Note the digests of the user's code. Returns a warning for each that has been edited."""
        edited = [
            _CODE_SETTINGS[key]
            for key, digest in digests.items()
            if self._code.get(key, digest) != digest
        ]
        self._code = digests
        return [
            f"The code of {setting} has been edited since the output's earlier rows were written. "
            "They stay as they are. To redo them, use --overwrite."
            for setting in edited
            if setting not in self.differences
        ]

    def accept(self, setting: str) -> None:
        """Record this setting's change without `--allow-change`, since it changes no row."""
        self._accepted.add(setting)

    def check_differences(self, *, allow_change: bool) -> None:
        """Raise SetupError if the output was made with other settings."""
        if self._changes_kind_of_row():
            raise SetupError(
                "An output cannot mix media files, a manifest's rows (input.media), texts and "
                "prepared rows. Use another output, or --overwrite."
            )
        if self.earlier and self.earlier.partition_by != self.job.partition_by:
            raise SetupError(
                f"output.partition_by: the output was made with {self.earlier.partition_by}. Use "
                "another output, or --overwrite."
            )
        lines = [
            f"  {key.removesuffix(CONTENT)}: its files have changed ({old[:8]} -> {new[:8]})"
            if key.endswith(CONTENT)
            else f"  {key}: {json.dumps(old)} -> {json.dumps(new)}"
            for key, (old, new) in self.differences.items()
            if key not in self._accepted
        ]
        if allow_change or not lines:
            return
        raise SetupError(
            "\n".join(["The output was made with other settings:", *lines])
            + "\nUse another output, --allow-change to keep the existing rows, "
            "or --overwrite to start again."
        )

    def check_columns(self, schema: pa.Schema) -> None:
        """Raise SetupError for other columns. The answer's may change while no row has one."""
        if not self.earlier:
            return
        schema = without(schema, self.job.drop)
        old_inputs = input_columns(self.earlier.settings["input.keep"], self.earlier.columns)
        inputs = input_columns(self.job.input.keep, schema)
        if self.has_success or inputs != old_inputs:
            check_same_columns(self.earlier, schema)

    def to_store(self, schema: pa.Schema, pin: str | None) -> StoredJob:
        """What job.json is to hold. `schema` has the dropped columns too."""
        defaulted = set(self._defaulted)
        identity = {IDENTITY: uuid.uuid4().hex}
        if self.earlier:
            # A job rebuilt from job.json gives every setting, though the user did not.
            defaulted |= set(self.earlier.defaulted) - self.differences.keys()
            identity = self.earlier.columns.metadata
        given = self.job.input
        quota = build_backend(self.job).profile.quota
        stored = StoredJob(
            format=PARTITIONED_FORMAT if self.job.partition_by else FORMAT,
            upstream=self.upstream,
            id_is_path="." in (given.id or "") and not id_is_key(given),
            has_spending=bool(quota and quota.is_metered)
            or bool(self.earlier and self.earlier.has_spending),
            settings=self._settings | {key + CODE: one for key, one in self._code.items()},
            defaulted=[key for key in self._settings if key in defaulted],
            with_secrets=keys_with_secrets(self.job),
            commit=pin,
            precision=None if self.precision == UNRECORDED else self.precision,
            step_commits=self.step_commits,
            arrow_schema=encode_schema(without(schema, self.job.drop).with_metadata(identity)),
            schema_before_drop=encode_schema(schema) if self.job.drop else None,
            files=self._files,
        )
        if self.earlier:
            stored.changes = self._history(self.earlier, stored)
        return stored

    def _history(self, earlier: StoredJob, now: StoredJob) -> list[SettingsChange]:
        """The earlier changes and this run's. A release may have stored secrets in the former."""
        latest = dict(self.differences)
        old, new = earlier.fingerprints, now.fingerprints
        for key in sorted(old.keys() | new.keys()):
            # The first record of something that was there all along is no change.
            is_comparable = (key in old and key in new) or _setting_of(key) in self.differences
            if is_comparable and old.get(key) != new.get(key):
                latest[key] = (old.get(key), new.get(key))
        if "backend.type" in latest:
            gone = earlier.settings.keys() - now.settings.keys()
            latest |= {key: (earlier.settings[key], None) for key in sorted(gone)}

        changes = list(earlier.changes)
        if latest:
            changes.append(SettingsChange(at=datetime.now(UTC), settings=latest))
        return [
            SettingsChange(
                at=change.at,
                settings={
                    key: (self._without_secrets(key, was), self._without_secrets(key, became))
                    for key, (was, became) in change.settings.items()
                },
            )
            for change in changes
        ]

    def _without_secrets(self, key: str, stored: Any) -> Any:
        """A stored value without what is a secret by its name, or is one in this job."""
        if key.endswith((CONTENT, CODE)):
            return stored
        hidden = secrets.hide_like(stored, self._settings.get(key))
        return secrets.redact(secrets.marked_among(hidden, self._secrets), _place(key))

    def _changes_kind_of_row(self) -> bool:
        if "input.prepared" in self.differences:
            return True
        if not all(self.differences.get("input.text", ())):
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
    return [
        key
        for key, value in dotted(job.model_dump()).items()
        if any(secrets.find(value, _place(key))) and not secrets.has_hidden(value)
    ]


def missing_secrets(job: Job, stored: StoredJob) -> list[str]:
    """The settings whose secrets a job that was rebuilt from the stored one has not been given."""
    given = keys_with_secrets(build_job(_with_earlier_secrets(job.model_dump(), stored)))
    return sorted(set(stored.with_secrets) - {"output", *given})


def _with_earlier_secrets(settings: dict[str, Any], earlier: StoredJob | None) -> dict[str, Any]:
    """An option that was a secret stays one, however it is given now."""
    return dict(secrets.marked_like(settings, earlier.nested_settings() if earlier else None))


def _has_default(job: Job, key: str) -> bool:
    *sections, name = key.split(".")
    section = reduce(getattr, sections, job)
    field = type(section).model_fields.get(name)
    return bool(field and getattr(section, name) == field.default)


def _place(key: str) -> secrets.Place:
    return tuple(key.split("."))


def _setting_of(key: str) -> str:
    """The stored setting that a pin or a fingerprint belongs to."""
    if key.endswith(CODE):
        return _CODE_SETTINGS[key.removesuffix(CODE)]
    return ".".join(key.removesuffix(CONTENT).split(".")[:2])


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
        nested = job.model_dump(mode="json", exclude_unset=exclude_unset)
    except PydanticSerializationError as error:
        raise SetupError(f"The `options` of a class can hold only JSON values. {error}") from None
    # JSON has lost the marks of secrets.
    return dotted(secrets.redact(secrets.hide_like(nested, secrets.redact(job.model_dump()))))
