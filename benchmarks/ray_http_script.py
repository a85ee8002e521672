"""The peer: Ray Data's own HTTP processor on three actors, set up for each case."""

import sys

import ray
from ray.data.llm import HttpRequestProcessorConfig, build_processor

WORKERS = 3

if __name__ == "__main__":
    corpus, output, url, rate = sys.argv[1:]
    # Each of its actors reserves a CPU, so the cluster is told that it has enough.
    ray.init(num_cpus=2 * WORKERS, include_dashboard=False)
    config = HttpRequestProcessorConfig(
        url=url,
        concurrency=(WORKERS, WORKERS),
        batch_size=32,
        qps=round(float(rate) / WORKERS) or None,
        max_retries=10,
        base_retry_wait_time_in_s=0.1,
    )
    processor = build_processor(
        config,
        preprocess=lambda row: {"payload": {"id": row["id"], "text": row["text"]}},
        postprocess=lambda row: {"id": row["id"], "echo": row["http_response"]["echo"]},
    )
    records = ray.data.read_json(corpus).repartition(target_num_rows_per_block=32)
    processor(records).write_parquet(output)
