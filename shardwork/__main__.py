"""`python -m shardwork`."""

from shardwork.jobs.cli import main

main()
