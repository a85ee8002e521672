"""Groups the members of a tar file into records, by WebDataset's rules."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, RowError
from shardwork.connectors.field_paths import top_key
from shardwork.connectors.formats import base, compression
from shardwork.connectors.formats.base import Fields, Split
from shardwork.connectors.formats.batches import Record
from shardwork.connectors.formats.jsonl import parse_json
from shardwork.connectors.formats.tar_members import BLOCK, TarCut, TarMember, TarWalk
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.text import storable

_KEY = "__key__"
_MAX_REQUEST_BYTES = 64 << 20
_KEY_AND_EXTENSION = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__(/|$)")
_TEXT = {"txt", "text", "transcript"}
_INTEGER = {"cls", "cls2", "index", "inx"}
_JSON = {"json", "jsn"}


def key_and_extension(member: TarMember) -> tuple[str, str] | None:
    """None for a member that is of no record, such as a README or macOS's `._` files."""
    match = _KEY_AND_EXTENSION.fullmatch(member.name)
    if not match or _METADATA.match(member.name):
        return None
    return storable(match[1]), storable(match[2].lower())


@dataclass
class _OpenRecord:
    """The members of one key that have been read so far."""

    offset: int
    key: str | None = None
    error: RowError | None = None
    members: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    is_damage: bool = False

    def close(self) -> Record:
        fields = {_KEY: self.key, **self.members}
        return Record(self.offset, self.error or fields, self.size, self.key)


def tar_records(stores: Stores, split: Split, fields: Fields) -> Generator[Record, None, None]:
    """A split's records. A member that is not among the `fields` is null, and is not read."""
    # With an end, a file's last split is fetched in one request too.
    is_planned = split.rows > 1 and split.size - split.start <= _MAX_REQUEST_BYTES
    fetched = split._replace(end=split.size) if is_planned and not split.end else split
    with compression.open_text(stores, fetched, split.start, keep=bool(split.end)) as file:
        grouper = _Grouper(TarWalk(file, split.start), fields, stores.tuning.max_member_bytes)
        for record in _with_lost_last_members(grouper.records(split.end)):
            yield record.close()
    if split.end is not None and grouper.stopped_at not in (None, split.end):
        raise FatalError(
            f"{uris.display(split.uri)} has a member that is a tar file itself, so it cannot be "
            "split by bytes. Compress it with gzip, and run the job with --overwrite."
        )


def _with_lost_last_members(records: Iterator[_OpenRecord]) -> Iterator[_OpenRecord]:
    """A damaged stretch is no row of its own if the record before has less than its neighbours."""
    held: list[_OpenRecord] = []
    usual = 0
    for record in chain(records, [_OpenRecord(0)]):
        if len(held) == 2 and len(held[0].members) < max(usual, len(record.members)):
            held[0].error = held.pop().error
        if len(held) == 1 and record.is_damage:
            held.append(record)
            continue
        yield from held
        usual, held = len(held[0].members) if held else 0, [record]


class _Grouper:
    """One pass over some members."""

    def __init__(self, walk: TarWalk, fields: Fields, max_bytes: int) -> None:
        self._walk = walk
        self._fields = fields
        self._max_bytes = max_bytes
        self._record: _OpenRecord | None = None
        self._damage: _OpenRecord | None = None
        """A damaged stretch after that record, until the next member shows whose it is."""
        self._usual: list[str] | None = None
        """The extensions of the record before."""
        self.stopped_at: int | None = None

    def records(self, end: int | None) -> Iterator[_OpenRecord]:
        try:
            for member in self._walk:
                key, extension = key_and_extension(member) or (None, "")
                if not (key or member.is_damaged):
                    continue
                is_same_key = self._record is not None and key == self._record.key
                if end is not None and member.offset >= end and not is_same_key:
                    self.stopped_at = member.offset
                    break
                if member.is_damaged:
                    self._note_damage(member, key)
                    continue
                if self._damage or not is_same_key:
                    yield from self._begin(member.offset, key, extension)
                self._add(member, extension)
        except TarCut as cut:
            yield from self._end_early(cut)
            return
        yield from filter(None, (self._record, self._damage))

    def _note_damage(self, member: TarMember, key: str | None) -> None:
        error = RowError("corrupt", f"The tar header at byte {member.offset:,} is damaged.")
        if self._record and key == self._record.key:
            self._record.error = error
        else:
            self._damage = self._damage or _OpenRecord(member.offset, key, error, is_damage=True)

    def _begin(self, offset: int, key: str | None, extension: str) -> Iterator[_OpenRecord]:
        """Go on to a key. A damaged header before it is its own, if it lacks its first member."""
        record, damage, self._damage = self._record, self._damage, None
        if record and damage and key == record.key:
            record.error = damage.error
            return
        self._record = _OpenRecord(offset, key)
        if damage:
            first = next(iter(record.members), extension) if record else extension
            if key == damage.key or extension != first:
                self._record = _OpenRecord(damage.offset, key, damage.error)
                damage = None
        if record:
            self._usual = list(record.members)
        yield from filter(None, (record, damage))

    def _end_early(self, cut: TarCut) -> Iterator[_OpenRecord]:
        """The last record is whole if it has the members of the one before."""
        record = self._record
        if record and not self._walk.is_in_member and list(record.members) == self._usual:
            yield record
            missing, record = f"after {record.key}", None
        else:
            missing = f"from {record.key} on" if record else "from here on"
        record = record or _OpenRecord(self._walk.offset)
        reason = f"{cut}, so any rows {missing} are missing. Was the copy interrupted?"
        record.error = base.broken_off(reason)
        yield record

    def _add(self, member: TarMember, extension: str) -> None:
        record, problem = self._record, None
        assert record
        record.size += BLOCK + member.size
        is_repeated = extension in record.members
        record.members[extension] = None
        if is_repeated:
            problem = RowError("invalid_record", f"The tar has {member.name!r} twice.")
        elif self._fields is not None and not any(
            top_key(one, [extension]) for one in self._fields
        ):
            return
        elif member.is_link:
            message = f"{member.name!r} is a link. Write the tar with -h --hard-dereference."
            problem = RowError("invalid_record", message)
        elif member.size > self._max_bytes:
            problem = base.too_large(self._max_bytes)
        else:
            try:
                record.members[extension] = _decoded(extension, self._walk.data(member.size))
            except (ValueError, RowError) as error:
                problem = RowError("invalid_record", f"{member.name!r} cannot be read: {error}")
        record.error = record.error or problem


def _decoded(extension: str, data: bytes) -> Any:
    kind = extension.rpartition(".")[2]
    if kind in _TEXT:
        return data.decode("utf-8-sig")
    if kind in _INTEGER:
        return int(data.decode("utf-8-sig"))
    return parse_json(data) if kind in _JSON else data
