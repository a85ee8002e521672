"""A driver with a test's tunables. It prints and exits as `shardwork run --json` does."""

import json
import sys

from shardwork import ShardworkError
from shardwork.jobs.config.load import build_job
from shardwork.jobs.driver.options import RunOptions
from shardwork.jobs.driver.preflight import Runtime
from shardwork.jobs.driver.run import execute
from tests.support.harness import tuned


def main(request):
    runtime = Runtime(stores=tuned(**request["tuning"]))
    try:
        summary = execute(build_job(request["job"]), RunOptions(**request["options"]), runtime)
    except ShardworkError as error:
        print(json.dumps(error.summary.model_dump()))
        return error.exit_status
    print(json.dumps(summary.model_dump()))
    return 0


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
