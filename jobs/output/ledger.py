"""What an output's workers have spent at a priced endpoint, in a file for each."""

from dataclasses import dataclass

from shardwork.connectors import uris
from shardwork.connectors.errors import FatalError, describe
from shardwork.connectors.ratelimit.budget import Spending
from shardwork.connectors.stores.client import Stores
from shardwork.connectors.threads import thread_map
from shardwork.jobs.output import format


@dataclass(frozen=True)
class StoredLedger:
    """The `Ledger` in a folder. A worker writes only its own file, so it needs no lease."""

    stores: Stores
    folder: str

    def read(self) -> dict[str, Spending]:
        files = [entry.uri for entry in self.stores.list(self.folder)]
        files = [uri for uri in files if not uris.name(uri).startswith(".")]
        workers = [uris.name(uri).removesuffix(".json") for uri in files]
        return dict(zip(workers, thread_map(self._read_entry, files), strict=True))

    def write(self, worker: str, spending: Spending) -> None:
        self.stores.write(f"{self.folder}{worker}.json", format.encode_spending(spending))

    def total(self) -> Spending:
        return Spending.total(self.read().values())

    def _read_entry(self, uri: str) -> Spending:
        try:
            return format.decode_spending(self.stores.read(uri))
        except (ValueError, LookupError, TypeError) as error:
            raise FatalError(
                f"{uris.display(uri)} is damaged ({describe(error)[:200]}). Restore it, or delete "
                "it to forget what one worker spent."
            ) from error
