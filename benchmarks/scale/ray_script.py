"""The peer on Ray Data, tuned: few large blocks, Arrow batches, and every core at work.

It validates nothing and commits nothing.
"""

import io
import os
import sys
from typing import Any
from unittest import mock

import pyarrow as pa
import ray
from ray._private.node import Node

from benchmarks.scale.models import loudness, words


class Words:
    def __call__(self, batch: pa.Table) -> pa.Table:
        answers = [words(text) for text in batch["text"].to_pylist()]
        return pa.table({"id": batch["id"], "answer": answers})


class Loudness:
    def __call__(self, batch: pa.Table) -> pa.Table:
        import soundfile

        ids, media = ("__key__", "wav") if "wav" in batch.column_names else ("path", "bytes")
        clips = (
            soundfile.read(io.BytesIO(data), dtype="float32")[0]
            for data in batch[media].to_pylist()
        )
        return pa.table({"id": batch[ids], "answer": [loudness(clip) for clip in clips]})


def main(kind: str, corpus: str, output: str, blocks: str, readers: str) -> None:
    # It is spared the same idle processes as Shardwork's private Ray, so that start-up is even.
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(Node, "start_monitor"),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        ray.init(include_dashboard=False, _system_config={"enable_metrics_collection": False})
    cores = int(ray.cluster_resources()["CPU"])
    options: dict[str, Any] = {"override_num_blocks": cores * int(blocks), "num_cpus": 0}
    options["concurrency"] = cores * int(readers)
    store = None
    if corpus.startswith("s3://"):
        from pyarrow.fs import S3FileSystem

        store = S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
    if kind == "records":
        rows = ray.data.read_json(corpus, **options)
    elif kind == "tars":
        del options["num_cpus"]
        rows = ray.data.read_webdataset(corpus, filesystem=store, decoder=None, **options)
    else:
        rows = ray.data.read_binary_files(corpus, include_paths=True, filesystem=store, **options)
    rows.map_batches(
        Words if kind == "records" else Loudness,
        batch_size=None,
        batch_format="pyarrow",
        # read_webdataset takes no num_cpus, so its tasks need the cores.
        num_cpus=0 if kind == "tars" else 1,
        compute=ray.data.ActorPoolStrategy(size=cores),
    ).write_parquet(output, ray_remote_args={"num_cpus": 0}, concurrency=max(cores // 2, 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
