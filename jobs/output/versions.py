"""Counts an output's rows by the version of the model that wrote them.

job.json has the time of each change, and a row has its `processed_at`. So that counting reads few
parts, a cache holds the rows of earlier versions for each unit. All other rows are the newest's.
"""

from bisect import bisect_right
from collections import Counter
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow.compute as pc

from shardwork.connectors import uris
from shardwork.connectors.errors import StoreError
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import format
from shardwork.jobs.output.format import CODE, CONTENT, EarlierRows, StoredJob
from shardwork.jobs.output.state import OutputFolder, OutputState

_NAMING_SETTINGS = tuple(f"backend.{key}" for key in ("model", "class", "endpoint", "url", "type"))
"""The first of these that is set is the model's name."""
_SELECTING_SETTINGS = ("revision", "variant", "target_model", "inference_component")


class _Period(NamedTuple):
    """A time in which one model wrote the rows."""

    since: datetime | None
    model: dict[str, str]
    """What tells it from other models."""


def rows_by_version(output: OutputFolder, state: OutputState) -> dict[str, int]:
    """The rows of each model version that has any, oldest first."""
    return labelled(state, earlier_rows(output, state))


def labelled(state: OutputState, earlier: EarlierRows | None) -> dict[str, int]:
    """As `rows_by_version`, given what `earlier_rows` has found."""
    if not state.stored_job:
        return {}
    periods = _periods(state.stored_job)
    rows = [0] * len(periods)
    for _, counts in earlier.parts.values() if earlier else ():
        for period, count in enumerate(counts):
            rows[period] += count
    rows[-1] = max(sum(counts.rows for counts in state.parts.values()) - sum(rows), 0)
    used = [(period.model, count) for period, count in zip(periods, rows, strict=True) if count]
    by_label = Counter[str]()
    for model, count in used:
        by_label[_label(model, [other for other, _ in used])] += count
    return dict(by_label)


def earlier_rows(output: OutputFolder, state: OutputState) -> EarlierRows | None:
    """Each part's rows from before the last change of model. None if there was no such change."""
    starts = _starts(state.stored_job)
    if not starts:
        return None
    cached = output.read_cache(format.VERSIONS, format.decode_earlier_rows)
    stored = {unit: one for unit, one in output.part_versions().items() if unit in state.parts}
    if cached and cached.until == starts[-1]:
        parts = {unit: entry for unit, entry in cached.parts.items() if unit in stored}
        unread = [unit for unit, (version, _) in parts.items() if version != stored[unit]]
    else:
        parts, unread = {}, list(stored)

    def count(unit: str) -> list[int]:
        rows = [0] * (len(starts) + 1)
        try:
            times = output.read_part(unit, ["processed_at"])["processed_at"]
        except StoreError as error:
            # A run may have removed it since the listing.
            if error.cause != "missing":
                raise
            return rows[:-1]
        for entry in pc.value_counts(times).to_pylist():
            rows[bisect_right(starts, entry["values"])] += entry["counts"]
        return rows[:-1]

    for unit, rows in zip(unread, thread_map(count, unread), strict=True):
        parts[unit] = stored[unit], rows
    return EarlierRows(starts[-1], {unit: entry for unit, entry in parts.items() if any(entry[1])})


def before_change(
    output: OutputFolder, state: OutputState, new_job: StoredJob
) -> EarlierRows | None:
    """If `new_job` brings another model, the cache in which every row so far is an earlier one."""
    starts, new_starts = _starts(state.stored_job), _starts(new_job)
    if new_starts[:-1] != starts or not new_starts:
        return None
    earlier = earlier_rows(output, state)
    parts = {}
    for unit, version in output.part_versions().items():
        if unit in state.parts:
            rows = (
                earlier.parts[unit][1] if earlier and unit in earlier.parts else [0] * len(starts)
            )
            parts[unit] = version, [*rows, state.parts[unit].rows - sum(rows)]
    return EarlierRows(new_starts[-1], parts)


def _starts(job: StoredJob | None) -> list[datetime]:
    """When each model after the first took over."""
    return [period.since for period in _periods(job) if period.since] if job else []


def _periods(job: StoredJob) -> list[_Period]:
    """The output's models in order, found by undoing its changes from the last to the first."""
    settings = job.settings | job.fingerprints
    periods = []
    for change in reversed(job.changes):
        model = _model(settings)
        settings = settings | {key: old for key, (old, _) in change.settings.items()}
        if _model(settings) != model:
            periods.append(_Period(change.at, model))
    return [_Period(None, _model(settings)), *reversed(periods)]


def _model(settings: dict[str, Any]) -> dict[str, str]:
    model = {
        "version": settings.get("backend.version"),
        "model": uris.display(next(filter(None, map(settings.get, _NAMING_SETTINGS)), "")),
        **{key: settings.get(f"backend.{key}") for key in _SELECTING_SETTINGS},
    }
    for key, value in settings.items():
        if key.startswith("backend") and key.endswith((CONTENT, CODE)):
            name = "code" if key.endswith(CODE) else key.removesuffix(CONTENT).rpartition(".")[2]
            model["files" if name == "model" else name] = value and value[:8]
    return {key: str(value) for key, value in model.items() if value}


def _label(model: dict[str, str], models: list[dict[str, str]]) -> str:
    """`backend.version` or the model's name, and whatever tells it from others of that name."""

    def name(one: dict[str, str]) -> str:
        return one.get("version") or one.get("model", "")

    namesakes = [other for other in models if name(other) == name(model)]
    details = [
        f"{key} {value}"
        for key, value in model.items()
        if any(other.get(key) != value for other in namesakes)
    ]
    return f"{name(model)} ({', '.join(details)})" if details else name(model)
