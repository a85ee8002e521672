"""The peer: transformers' detection pipeline on Ray Data, with one single-threaded actor per core.

Actors read their own files. It validates and commits nothing.
"""

import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

BATCH = 4


class Detector:
    def __init__(self, model: str, threshold: float) -> None:
        from benchmarks.contenders import detection_pipeline

        self.detect = detection_pipeline(model, threshold)

    def __call__(self, batch: pa.Table) -> pa.Table:
        import numpy as np
        from PIL import Image

        from shardwork.inference.media.images.picture import DecodedImage

        images = [Image.open(path).convert("RGB") for path in batch["path"].to_pylist()]
        found = self.detect([DecodedImage(*image.size, np.asarray(image)) for image in images])
        return pa.table({"id": batch["id"], "detections": found})


def main(corpus: str, output: str, model: str, threshold: str) -> None:
    ray.init(include_dashboard=False)
    rows: list[dict[str, Any]] = [
        {"id": file.name, "path": str(file)} for file in sorted(Path(corpus).iterdir())
    ]
    ray.data.from_items(rows, override_num_blocks=max(len(rows) // BATCH, 1)).map_batches(
        Detector,
        fn_constructor_args=(model, float(threshold)),
        batch_size=BATCH,
        batch_format="pyarrow",
        num_cpus=1,
        compute=ray.data.ActorPoolStrategy(size=int(ray.cluster_resources()["CPU"])),
    ).write_parquet(output, ray_remote_args={"num_cpus": 0})


if __name__ == "__main__":
    main(*sys.argv[1:])
