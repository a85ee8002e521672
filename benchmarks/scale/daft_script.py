"""The peer on Daft's native runner, in one process. It validates nothing and commits nothing."""

import io
import os
import sys

import daft

from benchmarks.scale.models import loudness, words


@daft.func.batch(return_dtype=daft.DataType.int64())
def count(texts: daft.Series) -> list[int]:
    return [words(text) for text in texts.to_pylist()]


@daft.func.batch(return_dtype=daft.DataType.float64())
def listen(files: daft.Series) -> list[float]:
    import soundfile

    return [
        loudness(soundfile.read(io.BytesIO(data), dtype="float32")[0]) for data in files.to_pylist()
    ]


def main(kind: str, corpus: str, output: str) -> None:
    store = daft.io.S3Config(
        endpoint_url=os.environ["AWS_ENDPOINT_URL"],
        region_name="us-east-1",
        key_id=os.environ["AWS_ACCESS_KEY_ID"],
        access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        use_ssl=False,
        max_connections=64,
    )
    daft.set_planning_config(default_io_config=daft.io.IOConfig(s3=store))
    if kind == "records":
        rows = daft.read_json(f"{corpus}/*.jsonl")
        rows = rows.select("id", count(daft.col("text")).alias("answer"))
    else:
        path, rows = daft.col("path"), daft.from_glob_path(f"{corpus}/**/*.wav")
        rows = rows.select(
            path.alias("id"), listen(path.download(max_connections=64)).alias("answer")
        )
    rows.write_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
