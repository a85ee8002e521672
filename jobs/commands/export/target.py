"""Where an export writes: the checks of its destination, and the count of what goes there."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from pydantic import BaseModel

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, SetupError
from shardwork.connectors.text import counted
from shardwork.jobs.commands.destination import destination
from shardwork.jobs.commands.export.selection import SelectedRows
from shardwork.jobs.output.reader import OutputReader

SUBTITLE_FORMATS = ("srt", "vtt")

_PARQUET_FILE_NAME = re.compile(r"(?:[^/=]+=[^/]*/)*data-\d{5,}\.parquet")


class ExportResult(BaseModel):
    """The result of `export`, as `--json` prints it."""

    destination: str
    format: str
    rows: int = 0
    files: int = 0
    left_out: dict[str, int] = {}
    warnings: list[str] = []


class ExportTarget:
    """The file or folder of one export. Making one raises SetupError if it may not be written."""

    def __init__(
        self, reader: OutputReader, rows: SelectedRows, to: str, format: str, *, overwrite: bool
    ) -> None:
        self.reader = reader
        self.rows = rows
        self.format = format
        self.stores, self.uri = destination(to, reader)
        if format == "parquet":
            self.is_folder = extension_of(to) != "parquet"
        else:
            self.is_folder = format in SUBTITLE_FORMATS
        self.had_files = next(self.stores.list(self.uri + "/"), None) is not None
        names_folder = to.endswith("/") or self.had_files or self._is_local_folder()
        if names_folder and not self.is_folder:
            self.uri += "/results.json" if format in ("coco", "nemo") else f"/results.{format}"
        is_file = self.stores.stat(self.uri) is not None
        if is_file and self.is_folder:
            raise SetupError(f"{to} is a file, and --format {format} writes a folder.")
        name = uris.display(self.uri)
        if overwrite:
            self._check_safe_to_overwrite()
        elif is_file or (self.is_folder and self.had_files):
            raise SetupError(f"{name} exists. Choose another, or use --overwrite.")
        self.result = ExportResult(destination=name, format=format, warnings=reader.warnings)

    def tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """The selected rows, which count as exported."""
        for table in self.rows.tables(columns):
            self.result.rows += len(table)
            yield table

    @contextmanager
    def staged(self, uri: str | None = None) -> Iterator[Path]:
        """Yield a local path and upload it afterwards, so that the file appears atomically."""
        with tempfile.TemporaryDirectory(prefix="shardwork-") as folder:
            path = Path(folder, "export")
            try:
                yield path
            except OSError as error:
                raise FatalError(f"{folder} cannot hold the file. Set TMPDIR. {error}") from error
            self.stores.upload(path, uri or self.uri)
        self.result.files += 1

    def delete_stale_parquet(self, written: set[str], keys: Sequence[str] = ()) -> None:
        """Delete the extra files of an earlier, larger export, which would duplicate rows.

        Those in folders of other `keys` may be an export of their own.
        """
        others = 0
        for file in list(self.stores.list(f"{self.uri}/")):
            name = uris.below(self.uri, file.uri)
            if file.uri in written or not _PARQUET_FILE_NAME.fullmatch(name):
                continue
            if [folder.partition("=")[0] for folder in name.split("/")[:-1]] in ([], list(keys)):
                self.stores.delete(file.uri)
            else:
                others += 1
        if others:
            self.result.warnings.append(
                f"{counted(others, 'file')} of another export, in key=value folders, stayed there."
            )

    def _check_safe_to_overwrite(self) -> None:
        """Refuse, even with --overwrite, to replace an input or to write around the output."""
        name = uris.display(self.uri)
        if self.is_folder and uris.holds(self.uri, self.reader.output.uri):
            raise SetupError(f"{name} holds the output. Choose a folder of its own.")
        plan = self.reader.state.plan
        inputs = (split.uri for unit in plan.rows for split in plan.splits(unit))
        if self.format == "parquet" and self.is_folder:
            replaces_input = any(
                uri.startswith(f"{self.uri}/data-")
                or _PARQUET_FILE_NAME.fullmatch(uris.below(self.uri, uri))
                for uri in inputs
            )
        else:
            replaces_input = self.uri in inputs
        if replaces_input:
            raise SetupError(f"{name} has the job's own input. Choose another place.")

    def _is_local_folder(self) -> bool:
        is_local = uris.scheme(self.uri) == "file"
        return is_local and Path(self.uri.removeprefix(uris.LOCAL)).is_dir()


def extension_of(location: str) -> str:
    return uris.name(uris.redact(location)).rpartition(".")[2].lower()
