"""A driver that holds its own worker. It prints and exits as `shardwork run --json` does."""

import json
import sys

from shardwork import ShardworkError
from tests.support.harness import run, tuned


def main(request):
    try:
        summary = run(request["job"], tuned(**request["tuning"]), **request["options"])
    except ShardworkError as error:
        print(json.dumps(error.summary.model_dump()))
        return error.exit_status
    print(json.dumps(summary.model_dump()))
    return 0


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
