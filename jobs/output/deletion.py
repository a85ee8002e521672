"""The only code that deletes or replaces what an output holds.

Each function rests on the user's request or on positive proof, which its docstring names. That
something was not found is never enough. The caller's stores check the lease before each change.
"""

from collections.abc import Iterable
from itertools import islice

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError
from shardwork.connectors.parts import JOB, part_name, unit_of
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.stores.driver import Entry
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import format
from shardwork.jobs.output.counts import RowCounts
from shardwork.jobs.output.state import OutputFolder

_PARTS_TO_LOOK_UP = 256


def everything(output: OutputFolder, stores: Stores) -> None:
    """For `--overwrite`, once its intent is stored. job.json proves whose files they are."""
    last = [output.own(JOB), output.own(format.INTENT)]
    state_files = [
        entry
        for entry in stores.list(output.own(""))
        if entry.uri not in last and not entry.uri.startswith(output.own(format.RUNS))
    ]
    parts = stores.list(f"{output.uri}/")
    _delete_all(stores, [entry for entry in parts if unit_of(uris.below(output.uri, entry.uri))])
    _delete_all(stores, state_files)
    for uri in last:
        _delete(stores, uri)


def unused_state(output: OutputFolder, stores: Stores, planned_units: Iterable[str]) -> None:
    """The plan and the counts of an output with no part. It keeps job.json, and the spending."""
    some_parts = list(map(output.part, islice(planned_units, _PARTS_TO_LOOK_UP)))
    if part := next(filter(None, thread_map(output.stores.stat, some_parts)), None):
        raise FatalError(f"{uris.display(part.uri)} exists, but was not listed. Run again.")
    kept = tuple(map(output.own, (JOB, format.RUNS, format.BATCH, format.SPENDING)))
    # From the last segment to the first, so that a crash leaves a valid plan.
    for entry in sorted(stores.list(output.own("")), reverse=True):
        if not entry.uri.startswith(kept):
            stores.delete(entry.uri, entry.version)


def replace_part(
    output: OutputFolder,
    stores: Stores,
    unit: str,
    staged: str,
    *,
    old: RowCounts | None,
    new: RowCounts,
) -> None:
    """Commit a staged part. One that is there gives way only to one that has kept its successes."""
    if old is None:
        is_safe = not output.stores.stat(output.part(unit))
    else:
        is_safe = new.rows - new.failed >= old.rows - old.failed
    if not is_safe:
        raise FatalError(
            f"{part_name(unit)} is not as the store showed it earlier, so it stays. Run again."
        )
    stores.move(staged, output.part(unit))


def rows_of_dropped_files(
    output: OutputFolder, stores: Stores, unit: str, staged: str | None
) -> None:
    """For `input.on_change: replace`, and for failures that the input no longer has.

    `staged` has the part's other rows, if it has any.
    """
    if staged:
        stores.move(staged, output.part(unit))
    else:
        _delete(stores, output.part(unit))
        _delete(stores, output.own(format.OPEN + unit))


def set_aside(output: OutputFolder, stores: Stores, name: str, target: str) -> None:
    """For `verify --repair`, which keeps the file under another name."""
    uri, unit = f"{output.uri}/{name}", unit_of(name)
    if not unit:
        stores.move(uri, target)
    elif entry := stores.stat(uri):
        # A move could arrive late, and take a part that another run has written since.
        stores.write(target, stores.read(uri))
        stores.delete(uri, entry.version)
        _delete(stores, output.own(format.OPEN + unit))


def replace_state_file(stores: Stores, staged: str, target: str) -> None:
    """Put the driver's own record in place."""
    stores.move(staged, target)


def marker(stores: Stores, uri: str) -> None:
    """A file that only states something, which the caller has just made untrue."""
    _delete(stores, uri)


def collected_batch(output: OutputFolder, stores: Stores, staging_folder: str) -> None:
    """A cloud batch's files, once its record says that they are of no more use."""
    record = output.own(format.BATCH_RECORD)
    for prefix in (f"{staging_folder}/", output.own(format.BATCH)):
        _delete_all(stores, [entry for entry in stores.list(prefix) if entry.uri != record])
    _delete(stores, record)
    empty_folders(stores, [uris.parent(record)])


def run_folder(stores: Stores, folder: str) -> None:
    """What a run has staged, its claim first. That run can then commit nothing."""
    stores.delete(f"{folder}/{format.CLAIM}")
    list(thread_map(stores.delete, [entry.uri for entry in stores.list(folder + "/")]))
    empty_folders(stores, [folder])


def unused_frame(stores: Stores, folder: str) -> None:
    """A stored frame that job.json does not name."""
    _delete_all(stores, stores.list(folder + "/"))
    empty_folders(stores, [folder, uris.parent(folder)])


def spilled(stores: Stores, objects: Iterable[str]) -> None:
    """What this run's workers have kept in its folder, for a unit that is now committed."""
    list(thread_map(stores.delete, objects))


def empty_folders(stores: Stores, folders: Iterable[str]) -> None:
    """Local folders, which stay unless they are empty."""
    for folder in folders:
        if uris.scheme(folder) not in ("s3", "gs"):
            stores.delete(folder)


def _delete(stores: Stores, uri: str) -> None:
    if entry := stores.stat(uri):
        stores.delete(uri, entry.version)


def _delete_all(stores: Stores, entries: Iterable[Entry]) -> None:
    """By version, so that a driver that wakes after a takeover deletes nothing that is new."""
    list(thread_map(lambda entry: stores.delete(entry.uri, entry.version), list(entries)))
