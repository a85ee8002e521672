"""An output's rows as a Ray Dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray.data


def dataset_of(units: Sequence[str], read: Callable[[str], pa.Table], schema: pa.Schema) -> Any:
    """Ray's workers read the parts, each as one block."""
    if not units:
        return ray.data.from_arrow(schema.empty_table())

    def read_parts(names: Any) -> Iterator[pa.Table]:
        yield from map(read, names["item"].to_pylist())

    names = ray.data.from_items(list(units))
    return names.map_batches(read_parts, batch_size=1, batch_format="pyarrow")
